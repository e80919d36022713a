"""Gives each pytest process whole devices, so that two tests never share one.

A device has three locks. `held` is the lease. `staying` says that its holder will not let go soon:
it has initialised the device, or is waiting for more. `reserved` keeps a free device for the one
process that is first in line for several, which would otherwise never find enough free at once.
"""

import os
import time

import psutil

from pytest_memprofile._backends import cards_of
from pytest_memprofile._backends.host_locks import HostLocks
from pytest_memprofile._backends.interface import VisibleDevice
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError

_POLL_SECONDS = 0.05
_DECIDING, _FIRST_IN_LINE = "deciding", "first in line"

# The kernel does not tell a process of its own locks, and pytest can run inside pytest.
_held_in_this_process: dict[str, "DeviceLeases"] = {}
os.register_at_fork(after_in_child=_held_in_this_process.clear)


class DeviceLeases:
    def __init__(self, spec: DeviceSpec) -> None:
        self._spec = spec
        self._held: dict[VisibleDevice, str] = {}  # each with the name of its locks
        self._reserved: list[str] = []
        self._fixed: list[VisibleDevice] | None = None
        if not spec.is_virtual:
            self._cards = cards_of(spec)
            self._visible = self._cards.visible_devices()  # before a lease narrows the variable
            self._locks = HostLocks()

    @property
    def visible_count(self) -> int:
        return self._spec.count if self._spec.is_virtual else len(self._visible)

    def acquire(self, count: int, timeout: float) -> dict[str, str]:
        """Wait until at least `count` devices are held, and return the environment to set.

        Devices that are already held are kept meanwhile, since instances may be running on them.
        """
        self._require_possible(count)
        if self._spec.is_virtual:
            return {}
        deadline = time.monotonic() + timeout
        candidates = self._visible if self._fixed is None else self._fixed[:count]
        try:
            while len(self._held) < count and not self._try_for(count, candidates):
                if time.monotonic() >= deadline:
                    raise MemprofileError(self._describe_timeout(count, timeout, candidates))
                time.sleep(_POLL_SECONDS)
        finally:
            self._leave_line()
            self._mark_staying(self._fixed is not None)
        return self._cards.selecting([device.selector for device in self._held])

    def release(self) -> None:
        """Let go of every device, unless this process has initialised them and cannot move."""
        if not self._held:
            return
        self._notice_initialisation()
        self._mark_staying(self._fixed is not None)
        if self._fixed is None:
            for name in self._held.values():
                self._locks.drop(f"{name} held")
                _held_in_this_process.pop(name, None)
            self._held.clear()

    def _require_possible(self, count: int) -> None:
        if count < 1:
            raise MemprofileError(f"a test cannot use {count} devices; ask for 1 or more")
        virtual = self._spec.is_virtual
        if count > self.visible_count:
            remedy = (
                f"ask for more, as in --memprofile-device virtual:4GiBx{count}"
                if virtual
                else f"check {self._cards.variable}, or use a machine with more"
            )
            raise MemprofileError(
                f"the test needs {count} devices and the run has {self.visible_count}; {remedy}"
            )
        if not virtual:
            self._notice_initialisation()
        if self._fixed is not None and count > len(self._fixed):
            raise MemprofileError(
                f"the test needs {count} devices, but pytest's process has already initialised "
                f"{len(self._fixed)} and cannot change them; run this test in a pytest run of its "
                'own, or give the earlier instances process="separate"'
            )

    def _notice_initialisation(self) -> None:
        if self._fixed is None and self._cards.has_read_variable():
            self._fixed = list(self._held) or self._visible

    def _try_for(self, count: int, candidates: list[VisibleDevice]) -> bool:
        """Take all the missing devices, or none. One process of the host decides at a time."""
        if not self._take_turn():
            return False
        try:
            missing = count - len(self._held)
            names = {d: self._lock_name(d) for d in candidates if d not in self._held}
            free = [device for device, name in names.items() if self._is_free(name)]
            if len(free) >= missing:
                for device in free[:missing]:
                    self._locks.take(f"{names[device]} held")
                    self._held[device] = names[device]
                    _held_in_this_process[names[device]] = self
                return True
            within_reach = sum(self._locks.holder(f"{n} staying") is None for n in names.values())
            self._prepare_to_wait(count, within_reach >= missing, [names[d] for d in free])
            return False
        finally:
            self._locks.drop(_DECIDING)

    def _take_turn(self) -> bool:
        for _ in range(100):
            if self._locks.take(_DECIDING):
                return True
            time.sleep(0.001)
        return False

    def _is_free(self, name: str) -> bool:
        # A holder passes reservations by: whoever made them may be waiting for its devices.
        obstacles = ("held",) if self._held else ("held", "reserved")
        return all(self._locks.holder(f"{name} {role}") is None for role in obstacles)

    def _prepare_to_wait(self, count: int, within_reach: bool, free: list[str]) -> None:
        if self._held and not within_reach:
            raise MemprofileError(
                f"the test holds {len(self._held)} of the {count} devices that it needs, and the "
                "rest are held by processes that are not about to let go; start the instance "
                "with the most devices first"
            )
        if self._held:
            self._mark_staying(True)
        elif within_reach and count > 1 and self._locks.take(_FIRST_IN_LINE):
            fresh = [name for name in free if name not in self._reserved]
            self._reserved += [name for name in fresh if self._locks.take(f"{name} reserved")]
        else:
            self._leave_line()

    def _leave_line(self) -> None:
        while self._reserved:
            self._locks.drop(f"{self._reserved.pop()} reserved")
        self._locks.drop(_FIRST_IN_LINE)

    def _mark_staying(self, staying: bool) -> None:
        for name in self._held.values():
            (self._locks.take if staying else self._locks.drop)(f"{name} staying")

    def _lock_name(self, device: VisibleDevice) -> str:
        """A device that an enclosing pytest holds is on loan: its borrowers queue apart."""
        name = device.identity
        while True:
            holder = self._locks.holder(f"{name} held")
            if name in _held_in_this_process:
                holder = os.getpid()
            elif not holder or holder not in (parent.pid for parent in psutil.Process().parents()):
                return name
            name += f" lent by {holder}"

    def _describe_timeout(self, count: int, timeout: float, candidates: list[VisibleDevice]) -> str:
        lines = [f"waited {timeout:g} s for {count} of {len(candidates)} devices"]
        for device in candidates:
            name = self._held.get(device) or self._lock_name(device)
            if (pid := self._locks.holder(f"{name} held")) is not None:
                who = f"pid {pid}" if pid else "a process of another container"
                stays = self._locks.holder(f"{name} staying") is not None
                why = ", which has initialised it or is waiting for more" if stays else ""
                lines.append(f"  device {device.selector} is held by {who}{why}")
        if self._fixed is not None:
            lines.append("  this process initialised its device before any lease, and cannot move")
        return "\n".join([*lines, "run fewer pytest processes at once, or wait longer"])
