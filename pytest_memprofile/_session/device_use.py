"""Holds a lease on real devices for as long as a test or its instances need them."""

import contextlib

from pytest_memprofile._backends.leases import DeviceLeases
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._environment import changed_environment
from pytest_memprofile._errors import MemprofileError

_WAIT_SECONDS = 4 * 3600.0  # others' whole suites may be ahead


class DeviceUse:
    def __init__(self, spec: DeviceSpec, *, in_parallel: bool) -> None:
        self._leases = DeviceLeases(spec)
        self._is_virtual = spec.is_virtual
        self._in_parallel = in_parallel
        self._environment = contextlib.ExitStack()

    def begin_test(self, stated: int | None) -> None:
        """Alone, a test sees every device, as it would without the gate. In parallel, one."""
        if stated:
            self.need(stated)
        elif not self._is_virtual:
            try:
                self.need(1 if self._in_parallel else self._leases.visible_count)
            except MemprofileError:  # an earlier test has tied this process to fewer devices
                self.need(1)

    def need(self, count: int) -> None:
        variables = self._leases.acquire(count, _WAIT_SECONDS)
        self._environment.close()
        self._environment.enter_context(changed_environment(variables))

    def release(self) -> None:
        if not self._is_virtual:
            self._leases.release()
            self._environment.close()
