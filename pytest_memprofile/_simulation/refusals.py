"""What a virtual device was asked and could not do.

The error may be swallowed, or raised in another thread or process. So it is also written to a
file beside the ledger, which the gate reads after each test.
"""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from pytest_memprofile._devices.spec import DeviceSpec, spec_from_environment
from pytest_memprofile._errors import MemprofileError

_MISSING = re.compile(
    r"(?:No module named|No such file or directory:) "
    r"'((?:cann_|flash_attn_npu|memfabric|memcache|mooncake|batch_invariant|xlite)\w*)"
)


def missing_for_lack_of_cann(traceback: str) -> str | None:
    """The reason to give, if the error is of a package or a program that only runs with CANN."""
    found = _MISSING.search(traceback)
    return found and f"{found[1]} needs CANN, and has no stand-in; run this on an NPU"


def file_of(spec: DeviceSpec) -> Path:
    return Path(f"{spec.ledger}.refusals")


def refuse(reason: str) -> MemprofileError:
    """Tell the gate, and return the error to raise."""
    _append(file_of, reason)
    return MemprofileError(reason)


def add_note(text: str) -> None:
    """Say how the whole run differs from one on a real device."""
    _append(_notes_of, text)


def take_refusals(spec: DeviceSpec) -> list[str]:
    """Those made since the last call, each once."""
    reasons = _read(file_of(spec)) if spec.ledger else []
    if reasons:
        file_of(spec).unlink()
    return reasons


def notes(spec: DeviceSpec) -> list[str]:
    return _read(_notes_of(spec)) if spec.ledger else []


def _notes_of(spec: DeviceSpec) -> Path:
    return Path(f"{spec.ledger}.notes")


def _append(path_of: Callable[[DeviceSpec], Path], text: str) -> None:
    if (spec := spec_from_environment()) and spec.ledger:
        with contextlib.suppress(OSError), path_of(spec).open("a", encoding="utf-8") as file:
            print(" ".join(text.split()), file=file)


def _read(file: Path) -> list[str]:
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    return list(dict.fromkeys(lines))
