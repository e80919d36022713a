"""Stands in for `npu-smi info`, from the ledger. It runs as a script, without this package."""

import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

# The table of _meters/native/ledger.h: a count of rows, then each row's bytes on each device.
_HEADER, _ROW = struct.Struct("i60x"), struct.Struct("16q")
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_RULE = f"+{'=' * 27}+{'=' * 15}+{'=' * 52}+"


def _setting(name: str) -> str:
    return os.environ[f"MEMPROFILE_NPU_{name}"]


def _processes() -> Iterator[tuple[int, tuple[int, ...]]]:
    """A row's process holds a lock on it for as long as it lives."""
    ledger = Path(_setting("LEDGER"))
    if not ledger.exists() or not ledger.stat().st_size:
        return
    with ledger.open("rb") as file:
        for row in range(*_HEADER.unpack(file.read(_HEADER.size))):
            held = _ROW.unpack(file.read(_ROW.size))
            question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, row, 1, 0)
            kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
            if kind != fcntl.F_UNLCK:
                yield pid, held


def _row(first: str, second: str, third: str) -> str:
    return f"| {first:<26}| {second:<14}| {third:<51}|"


def _listing() -> Iterator[str]:
    processes, chips = list(_processes()), range(int(_setting("COUNT")))
    name, total = _setting("MODEL").removeprefix("Ascend"), int(_setting("TOTAL_BYTES")) >> 20
    yield from (_RULE, f"| {'npu-smi (virtual NPU of pytest-memprofile)':<95}|", _RULE)
    yield _row("NPU   Name", "Health", "Power(W)    Temp(C)           Hugepages-Usage(page)")
    yield _row("Chip", "Bus-Id", "AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)")
    yield _RULE
    for chip in chips:
        used = sum(held[chip] for _, held in processes) >> 20
        yield _row(f"{chip:<6}{name}", "OK", "0           0                 0    / 0")
        yield _row("0", f"0000:{chip:02X}:00.0", f"0           0    / 0          {used} / {total}")
        yield _RULE
    yield _row("NPU     Chip", "Process id", f"{'Process name':<25}| Process memory(MB)")
    yield _RULE
    for chip in chips:
        here = [(pid, held[chip] >> 20) for pid, held in processes if held[chip]]
        for pid, mebibytes in here:
            yield _row(f"{chip:<8}0", str(pid), f"{'python':<25}| {mebibytes}")
        if not here:
            yield f"| {f'No running processes found in NPU {chip}':<95}|"
        yield _RULE


if __name__ == "__main__":
    if sys.argv[1:] != ["info"]:
        sys.exit("the virtual NPU's npu-smi answers only `npu-smi info`")
    print(*_listing(), sep="\n")
