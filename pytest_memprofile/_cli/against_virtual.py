"""The part of `memprofile doctor` that holds a virtual device against a card."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_memprofile._backends import backend_of
from pytest_memprofile._backends.detect import resolve_device
from pytest_memprofile._cli.across_devices import error_table
from pytest_memprofile._data.profile import Device
from pytest_memprofile._data.report import Report
from pytest_memprofile._devices.presets import presets_named
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line
from pytest_memprofile._reports import read_report

_SAMPLES = Path(__file__).parent.with_name("_samples.py")


def virtual_device_like(card: Device) -> str | None:
    names = presets_named(card.model)
    return f"virtual:{names[0]}:{card.total_bytes}" if names else None


def require_comparable(virtual: str, device: str) -> None:
    ours, theirs = parse_device(virtual), resolve_device(device, dry_run=False)
    backends = backend_of(ours), backend_of(theirs)
    is_like = type(backends[0]) is type(backends[1]) and backends[0].has_caching_allocator
    if not (ours.is_virtual and is_like):
        raise MemprofileError(
            f"{virtual} cannot be held against {device}: name a card or a preset with --device, "
            "and with --against a preset of the same vendor, as in virtual:910b3"
        )


def differences(device: str, virtual: str, env: dict[str, str], *, engine: bool) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="memprofile-") as folder:
        shutil.copy(_SAMPLES, Path(folder, "test_samples.py"))
        Path(folder, "pytest.ini").write_text("[pytest]\n")
        reports = [_run(Path(folder), each, env, engine=engine) for each in (virtual, device)]
    yield "Each row has the virtual device's figure, the other's, and the difference."
    yield from error_table(reports[0], reports[1], differing=True)
    for name, report in zip((virtual, device), reports, strict=True):
        for test in report.tests:
            if not test.body_passed:
                yield log_line(f"On {name}, {test.id} did not run: {test.reason}")


def _run(folder: Path, device: str, env: dict[str, str], *, engine: bool) -> Report:
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    command = [
        *(sys.executable, "-m", "pytest", "--memprofile-report-only", "--memprofile-no-limits"),
        *(f"--memprofile-device={device}", f"--memprofile-json={report}"),
        *(["--memprofile-dry-run"] if device.lower().startswith("virtual") else []),
        *([] if engine else ["-k", "not test_engine"]),
    ]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if not report.exists():
        said = (done.stdout + done.stderr).strip()[-1000:]
        raise MemprofileError(f"the samples did not run on {device}:\n{said}")
    return read_report(report)
