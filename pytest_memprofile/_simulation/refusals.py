"""What a virtual device was asked and could not do.

The error may be swallowed, or raised in another thread or process. So it is also written to a
file beside the ledger, which the gate reads after each test.
"""

import contextlib
from pathlib import Path

from pytest_memprofile._devices.spec import DeviceSpec, spec_from_environment
from pytest_memprofile._errors import MemprofileError


def file_of(spec: DeviceSpec) -> Path:
    return Path(f"{spec.ledger}.refusals")


def refuse(reason: str) -> MemprofileError:
    """Tell the gate, and return the error to raise."""
    if spec := spec_from_environment():
        with contextlib.suppress(OSError), file_of(spec).open("a", encoding="utf-8") as file:
            print(" ".join(reason.split()), file=file)
    return MemprofileError(reason)


def take_refusals(spec: DeviceSpec) -> list[str]:
    """Those made since the last call, each once."""
    file = file_of(spec)
    if spec.kind != "virtual" or not file.exists():
        return []
    reasons = file.read_text(encoding="utf-8").splitlines()
    file.unlink()
    return list(dict.fromkeys(reasons))
