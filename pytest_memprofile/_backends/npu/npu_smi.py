"""Runs `npu-smi info` and reads its two tables."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from dataclasses import dataclass

from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._errors import MemprofileError

VISIBLE_VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"
MOST_PROCESSES_LISTED = 8  # for each chip; npu-smi leaves the rest out without saying so
TIMEOUT_SECONDS = 30.0

_USUAL_FOLDERS = ("/usr/local/bin", "/usr/local/sbin", "/usr/local/Ascend/driver/tools")
_USAGE = re.compile(r"(\d+)\s*/\s*(\d+)")
_USAGE_TITLE = re.compile(r"(\w+)-Usage\s*\((\w+)\)")

_Row = list[str]


@dataclass(frozen=True)
class Chip:
    card: int
    number: int  # on its card
    name: str
    used_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Process:
    card: int
    chip: int
    pid: int  # in a container, this may be the host's number for it
    name: str
    used_bytes: int
    container_pid: int | None = None


@dataclass(frozen=True)
class Listing:
    chips: tuple[Chip, ...]  # in the order that ASCEND_RT_VISIBLE_DEVICES counts them
    processes: tuple[Process, ...] | None  # None where the driver prints no such table

    def processes_on(self, chip: Chip) -> list[Process]:
        return [p for p in self.processes or () if (p.card, p.chip) == (chip.card, chip.number)]


def find_npu_smi() -> str | None:
    return shutil.which("npu-smi") or shutil.which("npu-smi", path=os.pathsep.join(_USUAL_FOLDERS))


def read_npu_smi() -> Listing:
    program = find_npu_smi()
    if program is None:
        raise MemprofileError(
            "npu-smi was not found; put it on PATH (in a container, mount the host's "
            "/usr/local/bin/npu-smi and /usr/local/Ascend/driver)"
        )
    return parse_listing(_run([program, "info"]))


def _run(command: list[str]) -> str:
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise MemprofileError(f"cannot run {command[0]}: {error}; reinstall the driver") from None
    try:
        output, complaint = process.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise MemprofileError(
            f"`npu-smi info` did not answer in {TIMEOUT_SECONDS:g} s; check the NPU's driver"
        ) from None
    finally:
        if process.returncode is None:
            _abandon(process)
    if process.returncode:
        raise MemprofileError(
            f"`npu-smi info` exited with status {process.returncode}; check the NPU's driver\n"
            f"{(output + complaint).strip()[-1000:]}"
        )
    return output


def _abandon(process: "subprocess.Popen[str]") -> None:
    # A process that is stuck inside a driver outlives SIGKILL, so the wait has a limit.
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate(timeout=1)


def parse_listing(text: str) -> Listing:
    lines = (line.strip() for line in text.splitlines())
    rows = [[cell.strip() for cell in line[1:-1].split("|")] for line in lines if line[:1] == "|"]
    rows = [row for row in rows if not row[0].startswith(("npu-smi", "No running processes"))]
    split = next((at for at, row in enumerate(rows) if "Process id" in row), len(rows))
    try:
        chips = _read_chips(rows[:split])
        processes = _read_processes(rows[split:]) if rows[split:] else None
        places = {(chip.card, chip.number) for chip in chips}
        if any((process.card, process.chip) not in places for process in processes or ()):
            raise ValueError("a process is on a chip that is not listed")
    except (ValueError, LookupError) as error:
        raise MemprofileError(
            f"cannot read what `npu-smi info` printed ({error}); "
            f"please report it with this output\n{text.strip()[:2000]}"
        ) from None
    return Listing(chips, processes)


def _read_chips(rows: list[_Row]) -> tuple[Chip, ...]:
    """The titles take two rows, and so does each chip."""
    if len(rows) < 4 or len(rows) % 2:
        raise ValueError("no whole table of chips")
    if rows[0][0].split() != ["NPU", "Name"] or not rows[1][0].startswith("Chip"):
        raise ValueError("unknown titles over the chips")
    titles = _USAGE_TITLE.findall(rows[1][-1])
    column = titles.index(("HBM" if "HBM" in dict(titles) else "Memory", "MB"))
    chips = []
    for upper, lower in zip(rows[2::2], rows[3::2], strict=True):
        card, name = upper[0].split(maxsplit=1)
        usages = _USAGE.findall(lower[-1])
        if len(usages) != len(titles):
            raise ValueError(f"no memory figures for NPU {card}")
        used, total = (int(figure) * MiB for figure in usages[column])
        chips.append(Chip(int(card), int(lower[0].split()[0]), name, used, total))
    return tuple(chips)


def _read_processes(rows: list[_Row]) -> tuple[Process, ...]:
    titles, *rows = rows
    processes = []
    for row in rows:
        # A process chooses its own name, and may put the separator in it.
        name = titles.index("Process name")
        end = name + 1 + max(len(row) - len(titles), 0)
        cells = dict(zip(titles, [*row[:name], "|".join(row[name:end]), *row[end:]], strict=True))
        card, chip = row[0].split()
        inside = cells.get("Process id in container", "")
        processes.append(
            Process(
                int(card),
                int(chip),
                int(cells["Process id"]),
                cells["Process name"],
                int(cells["Process memory(MB)"]) * MiB,
                int(inside) if inside.isdecimal() else None,
            )
        )
    return tuple(processes)


def visible_numbers(installed: int) -> list[int]:
    """The position in npu-smi's table of each device that torch_npu counts."""
    text = os.environ.get(VISIBLE_VARIABLE)
    if text is None:
        return list(range(installed))
    well_formed = re.fullmatch(r"\d{1,9}(,\d{1,9})*,?", text, re.ASCII)
    numbers = [int(part) for part in text.split(",") if part] if well_formed else []
    if not numbers or numbers != sorted(set(numbers)) or numbers[0] >= installed:
        raise MemprofileError(
            f"{VISIBLE_VARIABLE}={text!r} selects no NPU; list numbers from 0 to {installed - 1} "
            "in ascending order, with commas and no spaces"
        )
    return [number for number in numbers if number < installed]
