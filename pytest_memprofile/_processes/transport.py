"""Calls and their results, pickled over a socket pair that only the two processes hold."""

import io
import pickle
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle

from pytest_memprofile._errors import InstanceError


class _ToHost(cloudpickle.Pickler):
    """A device tensor would initialise the device in the process that unpickles it."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and issubclass(type(value), torch.Tensor)
        if is_tensor and value.device.type not in ("cpu", "meta"):
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def pack(value: object, *, to_host: bool = False) -> bytes:
    buffer = io.BytesIO()
    (_ToHost if to_host else cloudpickle.Pickler)(buffer).dump(value)
    return buffer.getvalue()


class ChildTraceback(Exception):
    """Shown as the cause of an exception that was raised in an instance's own process."""


@dataclass(frozen=True)
class Raised:
    pickled: bytes | None
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        try:
            pickled = pack(error, to_host=True)
        except Exception:
            pickled = None
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(pickled, summary, "".join(traceback.format_exception(error)))

    def rebuild(self, name: str) -> BaseException:
        error: BaseException = InstanceError(f"{name} raised {self.summary}")
        try:
            original = pickle.loads(self.pickled or b"")
        except Exception:  # its class wants other arguments, or cannot be imported here
            pass
        else:
            if isinstance(original, Exception):  # the child's SystemExit is not ours to obey
                error = original
        error.__cause__ = ChildTraceback(f"in the process of {name}\n{self.traceback}")
        return error
