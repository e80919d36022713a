"""Puts together the `Profile` of what has been measured of an instance so far."""

import os
from dataclasses import dataclass, field, fields

from pytest_memprofile._data.profile import (
    SERVING,
    EngineKind,
    Loader,
    Phase,
    Profile,
    Sizing,
    Sleep,
    Teardown,
    Workload,
    Workspaces,
)
from pytest_memprofile._meters.protocol import Account
from pytest_memprofile._patch_inventory import applied_that_can_change_allocation
from pytest_memprofile._probe.device_log import DeviceLog
from pytest_memprofile._probe.host_log import HostLog
from pytest_memprofile._probe.layers import LayerLog
from pytest_memprofile._probe.places import PlaceLog
from pytest_memprofile._probe.rest_of_process import RestOfProcess
from pytest_memprofile._probe.serving import ServingLog


@dataclass(slots=True)
class Facts:
    """The fields of a Profile that are set as they become known, most by the engine's adapter."""

    name: str
    engine: EngineKind
    shares_process: bool
    rank: int = 0
    observed: bool = False
    first_test: bool = True
    indirect_work: bool = False
    unregistered_bytes: int = 0
    fraction: float | None = None
    budget_bytes: int | None = None
    kv_cache_bytes: int | None = None
    kv_cache_blocks: int | None = None
    kv_cache_tokens: int | None = None
    stated_kv_cache_bytes: int | None = None
    driver_bytes: int = 0
    graph_bytes: int = 0
    sizing: Sizing | None = None
    loader: Loader | None = None
    workspaces: Workspaces | None = None
    sleep: Sleep | None = None
    workload: Workload | None = None
    teardown: Teardown | None = None
    raised: str | None = None
    died: str | None = None


@dataclass
class Summary:
    """The logs that last as long as the instance."""

    account: Account
    layers: LayerLog
    places: PlaceLog
    device: DeviceLog
    host: HostLog
    process: RestOfProcess
    context: dict[str, str]
    code: dict[str, str] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)

    def profile(
        self, facts: Facts, phases: list[Phase], serving: ServingLog, errors: list[str]
    ) -> Profile:
        layers, device, process = self.layers, self.device, self.process
        base = layers.base_bytes
        by_name = {phase.name: phase for phase in phases}
        load, work = by_name.get("load"), by_name.get("profile_run") or by_name.get("requests")
        judged = [phase for phase in phases if facts.first_test or phase.name in SERVING]
        idle = phases[-1].end_bytes if phases else base
        peak = max((phase.peak_bytes for phase in judged), default=idle)
        return Profile(
            pid=os.getpid(),
            device=self.account.device.label,
            device_info=self.account.device,
            concurrent_stacks=layers.concurrent(),
            peak_bytes=peak + device.outside_torch + facts.graph_bytes + process.kept_bytes,
            unowned_bytes=process.kept_bytes,
            weights_bytes=load.end_bytes - load.start_bytes if load else base,
            activation_bytes=work.peak_bytes - work.start_bytes if work else 0,
            outside_torch_bytes=device.outside_torch,
            fragmentation_bytes=device.fragmentation,
            phases=tuple(phases),
            places=process.places | self.places.known,
            stacks=layers.stacks(),
            compiled_stacks=layers.unseen(),
            requests=serving.requests.summary(base) if serving.requests else None,
            calls=(*(serving.calls.summary() if serving.calls else ()), *process.calls),
            calling_threads=serving.calls.pooled_threads if serving.calls else 1,
            refusals=(*device.refusals.values(), *process.refusals),
            occupancy=device.occupancy.fullest,
            least_others_bytes=device.occupancy.least_others_bytes,
            host=dict(self.host.moments),
            strays=None if device.strays is None else tuple(device.strays.values()),
            errors=tuple(errors),
            notes=tuple(self.notes),
            patches=applied_that_can_change_allocation() if facts.engine == "vllm" else (),
            context=dict(self.context),
            code=dict(self.code),
            **{fact.name: getattr(facts, fact.name) for fact in fields(Facts)},
        )
