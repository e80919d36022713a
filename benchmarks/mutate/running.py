"""Gates one engine on a copy of the packages, in which some files have been replaced."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import msgspec
import psutil

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Report, TestRecord
from tests.ascend.checkout import Edit, check_out
from tests.project import ROOT

RESULTS = ROOT / "reports/mutate"
ENGINES = ("dense", "moe", "lora", "vision", "sleep")
PACKAGES = ("vllm", "vllm_ascend")
TESTS = Path(__file__).with_name("test_engines.py")
_RUNTIME = Path(__file__).with_name("runtime.py")

_CHECKOUT, _COUNTS, _CACHE = (RESULTS / name for name in ("checkout", "counts", "cache"))
_SECONDS = 600


@dataclass(frozen=True)
class Calls:
    """How often a function ran, or a mutant fired, in one setting."""

    number: int
    process: str
    pid: int
    phase: str
    on_device: bool
    in_main_thread: bool
    count: int
    kept_bytes: int


@dataclass(frozen=True)
class Run:
    record: TestRecord | None  # None if pytest wrote no report
    calls: tuple[Calls, ...]
    seconds: float

    @property
    def profile(self) -> Profile | None:
        instances = self.record.instances if self.record else ()
        return next((each for each in instances if each.engine == "vllm"), None)

    @property
    def engine_ran(self) -> bool:
        profile = self.profile
        return bool(profile and self.record.body_passed and not (profile.raised or profile.died))


def installed() -> Path:
    return Path(str(metadata.distribution("vllm").locate_file("")))


def releases() -> str:
    return "-".join(map(metadata.version, PACKAGES))


def released(file: str) -> str:
    return (installed() / file).read_text(encoding="utf-8")


def gate(
    engine: str,
    log: Path,
    baselines: Path,
    files: Mapping[str, str],
    *,
    records: bool = False,
    slots: int = 1,
    mutants: Sequence[object] = (),
    rises: Mapping[str, int] | None = None,
) -> Run:
    _replace(files)
    plan = {"counts": str(_COUNTS), "slots": slots, "mutants": mutants, "rises": rises}
    (_CHECKOUT / "_mutants.json").write_bytes(msgspec.json.encode(plan))
    for folder in (_COUNTS, _CACHE):  # a changed source compiles anew, so every run does
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    report = RESULTS / "report.json"
    report.unlink(missing_ok=True)
    command = [
        *(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short"),
        *(f"{TESTS}::test_{engine}", "--memprofile", "--memprofile-dry-run"),
        *("--memprofile-device=virtual:910b3", f"--memprofile-baselines={baselines}"),
        f"--memprofile-json={report}",
        *(["--memprofile-accept=the release has it"] if records else []),
    ]
    path = os.pathsep.join(filter(None, (str(_CHECKOUT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "VLLM_CACHE_ROOT": str(_CACHE)}
    began = time.monotonic()
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
        try:
            process.wait(_SECONDS)
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            for each in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
    tests = msgspec.json.decode(report.read_bytes(), type=Report).tests if report.exists() else ()
    return Run(next(iter(tests), None), tuple(calls_in(_COUNTS)), time.monotonic() - began)


def calls_in(folder: Path) -> Iterator[Calls]:
    settings = {file: json.loads(file.name) for file in sorted(folder.iterdir())}
    # A child has its parent's name until it has begun.
    names = {pid: name for name, pid, *_ in settings.values() if name != "MainProcess"}
    for file, (_, *setting) in settings.items():
        process = names.get(setting[0], "front end")
        counters = memoryview(file.read_bytes()).cast("Q")
        for number, count in enumerate(counters[::2]):
            if count:
                yield Calls(number, process, *setting, count, counters[2 * number + 1])


def _replace(files: Mapping[str, str]) -> None:
    """The copy is kept between runs, with a list of the files that may differ."""
    listed = _CHECKOUT / f"{releases()}.json"
    if not listed.exists():
        shutil.rmtree(_CHECKOUT, ignore_errors=True)
        check_out(_CHECKOUT, Edit("version.py", "", "", package="vllm"))  # so that it is copied
        listed.write_text("[]")
    for file in json.loads(listed.read_bytes()):
        if file not in files:
            shutil.copy2(installed() / file, _CHECKOUT / file)
    listed.write_text(json.dumps(list(files)))
    for file, source in files.items():
        if (_CHECKOUT / file).read_text(encoding="utf-8") != source:  # else its bytecode will do
            (_CHECKOUT / file).write_text(source, encoding="utf-8")
    shutil.copy2(_RUNTIME, _CHECKOUT / "_mutants.py")
