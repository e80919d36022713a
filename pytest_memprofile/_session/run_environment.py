"""Puts a run's device and hub in the environment, where every process of the run finds them."""

import contextlib
import os
import tempfile
from dataclasses import replace

from pytest_memprofile._data.messages import LIMITS_VARIABLE, PROBE_VARIABLE, SNAPSHOTS_VARIABLE
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.vllm.platforms import platform_of
from pytest_memprofile._environment import changed_environment
from pytest_memprofile._private_files import run_folder
from pytest_memprofile._processes.probe_registry import ProbeRegistry
from pytest_memprofile._simulation.models.hubs import MODELS_VARIABLE
from pytest_memprofile._startup import device_environment, join_run

_LONGEST_TEMP_FOLDER = 70  # a socket's whole path must fit in 108 bytes


class RunEnvironment:
    def __init__(
        self, spec: DeviceSpec, models: str | None = None, snapshots: str | None = None
    ) -> None:
        parent = None if len(os.fsencode(tempfile.gettempdir())) < _LONGEST_TEMP_FOLDER else "/tmp"
        self._undo = contextlib.ExitStack()
        self._pid = os.getpid()
        self._folder = folder = self._undo.enter_context(run_folder(parent))
        # A virtual device is this process's own, so parallel workers never share one.
        self.spec = replace(spec, ledger=str(folder / "ledger")) if spec.is_virtual else spec
        self.probes = ProbeRegistry(folder / "probes")
        self._undo.callback(self.probes.close)
        variables = {**device_environment(self.spec), PROBE_VARIABLE: str(folder / "probes")}
        variables[LIMITS_VARIABLE] = "0"
        if models:
            variables[MODELS_VARIABLE] = models
        if snapshots:
            variables[SNAPSHOTS_VARIABLE] = snapshots
        self._undo.enter_context(changed_environment(variables))
        join_run()

    def follow_fork(self) -> bool:
        """Give a forked process that runs tests a hub of its own. False if this is none."""
        if self._pid == os.getpid():
            return False
        self._pid = os.getpid()
        address = self._folder / f"probes{self._pid}"
        self.probes, os.environ[PROBE_VARIABLE] = ProbeRegistry(address), str(address)
        return True

    @staticmethod
    def want_limits(wanted: bool) -> None:
        """Of the engines that start from now on."""
        os.environ[LIMITS_VARIABLE] = str(int(wanted))

    @staticmethod
    def wanting_limits(wanted: bool) -> contextlib.AbstractContextManager[None]:
        return changed_environment({LIMITS_VARIABLE: str(int(wanted))})

    def close(self) -> None:
        self._undo.close()


def excluded_by_vllm_plugins(spec: DeviceSpec, allowed: str | None) -> str | None:
    """The complaint, if this value of VLLM_PLUGINS keeps the gate out of vLLM."""
    needed = platform_of(spec).plugins_needed()
    if allowed is None or set(needed) <= set(allowed.split(",")):
        return None
    return f"VLLM_PLUGINS={allowed!r} shuts the gate out of vLLM; add {','.join(needed)} to it"
