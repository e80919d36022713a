"""What the rest of the gate may ask of a kind of device."""

import abc
import contextlib
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pytest_memprofile._data.profile import Workspaces
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.protocol import Meter
from pytest_memprofile._patching import when_imported

DEVICE_NODES = Path("/dev")

_WAY_OUT = "To run without one, use --memprofile-device virtual:4GiB."


@dataclass(frozen=True)
class Backend(abc.ABC):
    """Only `open_meter` imports torch."""

    spec: DeviceSpec

    torch_package: ClassVar[str] = "torch"  # until it is imported, a process has no tensor here
    # Such an allocator has a lock, keeps a history, and knows the blocks made before we looked.
    has_caching_allocator: ClassVar[bool] = True
    # Its tensors are then like the host's, and its kernels take scratch space for each thread.
    computes_on_cpu: ClassVar[bool] = False
    left_out: ClassVar[str] = ""  # of a real card's memory, when it is virtual

    @abc.abstractmethod
    def require_usable(self) -> None:
        """Raise with the cause and the remedy, if this machine cannot provide the device."""

    @abc.abstractmethod
    def open_meter(self) -> Meter:
        """Opening it does not initialise the device."""

    @abc.abstractmethod
    def environment(self) -> dict[str, str]:
        """What every process of a run needs. Builds a stand-in driver, once."""

    def enter_process(self) -> None:  # noqa: B027  most need nothing
        """Call with `environment` in force, before torch is imported."""

    def execution_mode(self) -> contextlib.AbstractContextManager[object]:
        """Put this around an instance's work."""
        return contextlib.nullcontext()

    def workspaces(self) -> Workspaces | None:
        """None unless operators' workspaces come from a catalogue."""
        return None

    def not_simulated(self, error: str) -> str | None:
        """What the virtual device lacks, if that explains the error."""
        return None


@dataclass(frozen=True)
class VisibleDevice:
    selector: str  # what names it in the visible-devices variable
    identity: str  # the same for every process of the host, whatever it can see


class Accelerator(Backend):
    """A vendor's cards, or a stand-in for their driver."""

    product: ClassVar[str]
    variable: ClassVar[str]  # that selects the visible devices
    nodes: ClassVar[str]  # a pattern for their files in /dev
    tool: ClassVar[str]
    torch_module: ClassVar[str]

    def is_present(self) -> bool:
        """Either sign will do: a device whose tool is missing, or the reverse, is a broken one."""
        return any(DEVICE_NODES.glob(self.nodes)) or self._find_tool() is not None

    def is_hidden(self) -> bool:
        return os.environ.get(self.variable, "unset").strip() in ("", "-1")

    def is_initialised(self) -> bool:
        module = sys.modules.get(self.torch_module)
        return module is not None and bool(module.is_initialized())

    def has_read_variable(self) -> bool:
        """Whether it may be too late for this process to choose its devices."""
        return self.is_initialised()

    def visible_devices(self) -> list[VisibleDevice]:
        return [] if self.is_hidden() else self._listed_devices()

    def selecting(self, selectors: list[str]) -> dict[str, str]:
        return {self.variable: ",".join(selectors)}

    @abc.abstractmethod
    def makes(self, label: str) -> bool:
        """Whether a real device with this label is of this kind."""

    def require_usable(self) -> None:
        if self.spec.is_virtual:
            try:
                return self._require_torch()
            except MemprofileError as error:
                why = f"a virtual {self.product} runs its vendor's own allocator, and {error}"
                raise MemprofileError(f"{why}. A size, as in virtual:4GiB, needs none") from None
        if not self.is_present():
            raise MemprofileError(f"this machine has no {self.product}. {_WAY_OUT}")
        if self.is_hidden():
            hidden = f"{self.variable} hides every {self.product}; unset it"
            raise MemprofileError(f"{hidden}. {_WAY_OUT}")
        try:
            if not self.visible_devices():
                raise MemprofileError("its driver lists no device")
            self._require_torch()
        except MemprofileError as error:
            why = f"cannot use this machine's {self.product}: {error}"
            raise MemprofileError(f"{why}\n{_WAY_OUT}") from None

    def enter_process(self) -> None:
        if self.spec.is_virtual:
            self._load_stand_in()
            when_imported("torch", lambda _: _follow_host_tensors())

    def _find_tool(self) -> str | None:
        return shutil.which(self.tool)

    @abc.abstractmethod
    def _listed_devices(self) -> list[VisibleDevice]: ...

    @abc.abstractmethod
    def _require_torch(self) -> None: ...

    @abc.abstractmethod
    def _load_stand_in(self) -> None: ...


def _follow_host_tensors() -> None:
    from pytest_memprofile._meters.native import host_sites

    host_sites.follow()
