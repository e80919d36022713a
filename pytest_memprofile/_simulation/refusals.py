"""What a virtual device was asked and could not do.

The error may be swallowed, or raised in another thread or process. So it is also written to a
file beside the ledger, which the gate reads after each test.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_memprofile._data.report import MISSING_OPERATOR
from pytest_memprofile._devices.spec import DeviceSpec, spec_from_environment
from pytest_memprofile._errors import MemprofileError

_MISSING = re.compile(
    r"(?:No module named|No such file or directory:) "
    r"'((?:cann_|flash_attn_npu|memfabric|memcache|mooncake|batch_invariant|xlite)\w*)"
)
_NO_OPERATOR = re.compile(
    r"'_C_ascend' object has no attribute '(\w+)'|_C_ascend::(\w+) does not exist"
)
# torch ends its complaint about arguments with the operator's schema.
_OTHER_SCHEMA = re.compile(r"(?:Declaration|Schema): _C_ascend::(\w+)")
# They compile kernels as they run, and then read what they have compiled.
NVIDIA_LEFT_OUT = ("FlashInfer", "Humming")
_diversions: list[list[str]] = []


def missing_for_lack_of_cann(traceback: str) -> str | None:
    """The reason to give, if the error is of something that only CANN can build or run."""
    remedy = "build the checkout's extension and name it with --extension, or run this on an NPU"
    if operator := _NO_OPERATOR.search(traceback):
        return f"{MISSING_OPERATOR} has no operator {operator[1] or operator[2]}; {remedy}"
    if operator := _OTHER_SCHEMA.search(traceback):
        return f"{MISSING_OPERATOR} has an operator {operator[1]} with other arguments; {remedy}"
    found = _MISSING.search(traceback)
    return found and f"{found[1]} needs CANN, and has no stand-in; run this on an NPU"


def missing_for_lack_of_nvcc(traceback: str) -> str | None:
    """The reason to give, if the error is of a library that the CUDA stand-in leaves out."""
    for library in NVIDIA_LEFT_OUT:
        missing = f"import of {library} halted|No module named '{library}"
        if re.search(f"{missing}|{library}.* is not valid .*ImportError", traceback, re.IGNORECASE):
            return (
                f"this needs {library}, which compiles its own kernels and cannot run in a dry "
                "run; leave out any flag that chooses it, and vLLM's kernels take its place"
            )
    return None


def file_of(spec: DeviceSpec) -> Path:
    return Path(f"{spec.ledger}.refusals")


def refuse(reason: str) -> MemprofileError:
    """Tell the gate, and return the error to raise."""
    if _diversions:
        _diversions[-1].append(reason)
    else:
        _append(file_of, reason)
    return MemprofileError(reason)


@contextlib.contextmanager
def diverted(reasons: list[str]) -> Iterator[None]:
    """For work that is not a test's, whose refusals the gate must not blame on one."""
    _diversions.append(reasons)
    try:
        yield
    finally:
        _diversions.pop()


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
