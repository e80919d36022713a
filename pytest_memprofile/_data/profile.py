"""What was measured of one instance on one device, during one test."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_memprofile._data.places import HELD_BY, OTHER, Change, Place, Sizes
from pytest_memprofile._data.sizes import GiB

Mode = Literal["hardware", "virtual", "dry_run"]
PhaseName = Literal[
    "init",
    "load",
    "profile_run",
    "graph_estimate",  # a trial capture, on a trial KV cache
    "kv_cache",
    "graph_capture",
    "sampler_warm_up",
    "warm_up",
    "requests",
    "sleep",  # and waking
    "weight_update",
]
SERVING: tuple[PhaseName, ...] = ("requests", "sleep", "weight_update")  # the rest is start-up
# The phases whose peak may be start-up's. What loading needs above the weights has a figure of its
# own. The graphs' trial and the sampler's warm-up would hide a rise in all the rest.
START_UP_PEAKS: tuple[PhaseName, ...] = ("profile_run", "kv_cache", "graph_capture", "warm_up")
# Prefill, decode and mixed are the model's forward pass, by what the step holds.
StepKind = Literal[
    "encoder", "prefill", "decode", "mixed", "sampler", "pooler", "draft", "adapters", "sleep"
]
# The last two are no instances, but own what no instance does.
EngineKind = Literal["vllm", "other", "factory", "watch", "test", "child"]
Shape = Literal["flat", "step", "steady", "sawtooth"]

START_UP = "after start-up"  # as a moment at which host memory is counted
GARBAGE = "a reference cycle that waits for the garbage collector"  # as a holder
THE_TEST = "the test"  # as the owner of what no instance owns
# As calls.
BACKWARD = "backward"
REST_OF_START_UP, REST_OF_PROCESS = "the rest of its start-up", "the rest of its process"

MODE_NAMES: dict[Mode, str] = {
    "hardware": "real device",
    "virtual": "virtual device",
    "dry_run": "dry run",
}


def nominal_size(gibibytes: float) -> int:
    """A card reports a little under what it is sold as, by an amount that its driver decides."""
    step = 8 if gibibytes > 16 else 4
    return step * math.ceil(gibibytes / step)


@dataclass(frozen=True)
class Device:
    model: str
    total_bytes: int
    mode: Mode
    index: int = 0

    @property
    def label(self) -> str:
        """Model, size and mode: the part of a baseline's key that names the device."""
        size = self.total_bytes / GiB
        shown = nominal_size(size) if self.mode == "hardware" else f"{size:.6g}"
        return f"{self.model} {shown} GiB ({MODE_NAMES[self.mode]})"


@dataclass(frozen=True)
class Retained:
    """Like allocations that stayed alive: where they were made, and what holds them."""

    count: int
    total_bytes: int
    tensor: str | None = None  # "[65536, 3420] bfloat16"
    module: str | None = None
    line: str | None = None
    holder: str | None = None
    bound: str | None = None  # the limit that its holder keeps to, such as "maxlen=64"
    place: Place | None = None

    @property
    def name(self) -> str:
        """As a baseline stores what is left. One line may allocate for many holders."""
        place = self.place.name if self.place else "memory" if self.holder else OTHER
        return place + HELD_BY + re.sub(r"\.\d+", "", self.holder) if self.holder else place


@dataclass(frozen=True)
class Phase:
    """The instance's bytes in torch's allocator over one phase of its life."""

    name: PhaseName
    start_bytes: int
    peak_bytes: int
    end_bytes: int
    largest: tuple[Retained, ...] = ()  # the largest allocations of this phase alive at its peak
    kept: tuple[Retained, ...] = ()  # what it left allocated, if the KV cache was sized before it
    # The part of its bytes that is KV cache, where some of the cache was asleep or not yet mapped.
    kv_cache_bytes: int | None = None
    repeats: "Requests | None" = None  # what was held before each sleep, or each weight update
    # All of the instance's larger places, or None where they are not known.
    at_peak: Sizes | None = None
    at_end: Sizes | None = None
    loose_bytes: int = 0  # the part of its end that is results or garbage, and not in `at_end`
    largest_blocks: Sizes = field(default_factory=dict)  # that each place made, freed or not

    @property
    def held_bytes(self) -> int:
        return self.end_bytes - self.loose_bytes


@dataclass(frozen=True)
class Stack:
    """The pass through a run of like layers that grew the most in one phase."""

    path: str
    phase: PhaseName
    layers: int
    growth_bytes_per_layer: int
    shape: Shape = "flat"
    after_layer_bytes: tuple[int, ...] = ()
    autograd: bool = False
    trainable: tuple[str, ...] = ()  # one layer's parameters that require grad
    kept: tuple[Retained, ...] = ()  # what one layer left behind
    raised_in: str | None = None  # the layer in which the pass raised
    raised: str | None = None
    # The figure above is the typical layer's, which stays put if only a few layers change.
    mean_growth_bytes_per_layer: int | None = None
    growth_by_layer: dict[str, int] = field(default_factory=dict)  # of those that kept anything
    compiled: bool = False  # read at each layer's attention, inside a compiled graph


@dataclass(frozen=True)
class Sizing:
    """How the engine sized its KV cache, beside what we measured meanwhile."""

    charged_bytes: int  # what the engine took off its budget before giving the rest to the cache
    own_bytes: int  # what we measured as its own
    others_before_bytes: int  # everything else on the device, as start-up began
    others_after_bytes: int  # and as the profile run ended
    engine_figures: dict[str, int] = field(default_factory=dict)
    for_graphs_bytes: int = 0  # what the engine set aside for the graphs that it captures later
    line: str | None = None  # where the worker's method that does the sizing begins
    available_bytes: int | None = None  # what it left for the cache; negative if nothing fits


@dataclass(frozen=True)
class Requests:
    """What the instance held between requests. Long runs are thinned evenly."""

    count: int
    served: tuple[int, ...] = ()  # requests finished at each sample
    device_bytes: tuple[int, ...] = ()
    host_bytes: tuple[int, ...] = ()
    # Bytes per request that were still held after the test had returned, so not by the test itself.
    # Only looked into when the figure is growing.
    outlived_on_device: int | None = None
    outlived_on_host: int | None = None
    kept_on_device: tuple[Retained, ...] = ()  # what one request left behind
    kept_on_host: tuple[Retained, ...] = ()
    collected_bytes: int = 0  # the most device memory that one run of the garbage collector freed
    # Device memory outside torch. Other processes' growth may be in the samples, so growth is
    # confirmed with the driver, in bytes per request.
    outside_torch_bytes: tuple[int, ...] = ()
    confirmed_outside_torch: int | None = None
    # Requests that arrive together show no trend. These are the containers that gained an entry
    # for each, in bytes per request; None if there was no batch.
    batch_on_device: tuple[Retained, ...] | None = None
    batch_on_host: tuple[Retained, ...] | None = None
    # The host memory of the engine's processes that have no worker, by what runs in them.
    processes: "dict[str, Requests]" = field(default_factory=dict)
    blocks_gained: int = 0  # on the device, since its growth was noticed
    # Of earlier tests in the process: their highest rates, by memory and holder, and all they left.
    earlier_rates: dict[str, Sizes] = field(default_factory=dict)
    earlier_host_bytes: int = 0
    # By memory, how many samples came before one of the last calls gave the growth back.
    emptied_after: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class HostMemory:
    """An instance's host memory in one process, by holder. After start-up, beyond start-up's.

    What is made once for a whole process is added by whichever test comes first. So a baseline
    stores what is held, and a run is judged by what it added.
    """

    held: Sizes
    added: Sizes
    lines: dict[str, tuple[Change, ...]] = field(default_factory=dict)  # of what each holder added


@dataclass(frozen=True)
class Loader:
    """The model's own `load_weights`, in a dry run."""

    rise_bytes: int = 0  # by how much it raised the peak of loading
    skipped: str | None = None  # why it did not run


@dataclass(frozen=True)
class Workspaces:
    """What a stand-in driver's catalogue has answered for, in the instance's process."""

    operators: int  # kinds that ran
    catalogued: int
    largest_bytes: int


@dataclass(frozen=True)
class Sleep:
    """The sleep that gave back the least, read from the device's free memory."""

    level: int
    freed_bytes: int
    kept: tuple[Retained, ...] = ()
    left_bytes: int | None = None  # the most that it still took of the device, in any sleep


@dataclass(frozen=True)
class Teardown:
    left_bytes: int
    kept: tuple[Retained, ...] = ()
    survivors: tuple[str, ...] = ()  # processes that outlived the instance
    # The part of `left_bytes` that only the engine's own process-wide caches hold.
    known_bytes: int = 0
    known: tuple[Retained, ...] = ()
    places: Sizes = field(default_factory=dict)  # with what is left outside torch


@dataclass(frozen=True)
class Call:
    """The highest call of one method."""

    name: str
    peak_bytes: int  # above what the instance held as it began
    # Less what may not come again in another order: what it kept, and other threads' calls.
    least_bytes: int
    places: Sizes = field(default_factory=dict)
    is_direct: bool = True  # a call on the handle, and not of a sub-object or a generator


@dataclass(frozen=True)
class Refusal:
    """An allocation that the device had no room for."""

    size_bytes: int
    free_bytes: int
    phase: PhaseName
    line: str | None = None
    held_bytes: int = 0  # by the instance itself
    survived: bool = True  # the test went on to pass


@dataclass(frozen=True)
class Occupancy:
    """Who had the device when it was at its fullest, in one phase of the instance's."""

    phase: PhaseName
    own_bytes: int
    others_bytes: int


@dataclass(frozen=True)
class Stray:
    """The most that the instance held on a device other than its own."""

    index: int
    peak_bytes: int
    phase: PhaseName
    kept: tuple[Retained, ...] = ()


@dataclass(frozen=True)
class Step:
    """The highest step of one kind, in one scenario."""

    kind: StepKind
    peak_bytes: int  # all of the instance's bytes in torch's allocator, and any that were refused
    places: Sizes = field(default_factory=dict)  # the part of the peak that was freed again
    largest: tuple[Retained, ...] = ()


@dataclass(frozen=True)
class Scenario:
    """Requests that take an engine to one of its limits."""

    name: str
    code: str = ""  # Python that sends the same requests to `llm`
    steps: tuple[Step, ...] = ()
    raised: str | None = None
    out_of_memory: bool = False


@dataclass(frozen=True)
class Reach:
    what: str
    reached: int
    limit: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The gate's own requests, which an engine serves after the tests' and just before it ends."""

    engine_id: str
    state: Literal["due", "run", "reused"] = "due"  # reused from an engine that was the same
    scenarios: tuple[Scenario, ...] = ()
    reach: tuple[Reach, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)  # what could not be exercised, and why
    kept: Sizes | None = None  # at its end, beyond what start-up kept
    outside_torch_bytes: int = 0  # that it added
    between_steps: Sizes = field(default_factory=dict)  # the peak of the rest of its process
    asleep: Sizes | None = None  # what a sleep after it left on the device
    idle_kv_blocks: int | None = None  # in use with no request in the engine
    idle_kv_blocks_after: str = (
        ""  # the first scenario that left any; empty for the tests' requests
    )
    requests: Requests | None = None
    host: dict[str, HostMemory] = field(default_factory=dict)
    unbounded_caches: Sizes = field(default_factory=dict)  # what each gained with a request
    places: dict[str, Place] = field(default_factory=dict)
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One instance's figures. docs/reference.md describes each field."""

    name: str
    rank: int = 0
    pid: int
    device: str
    device_info: Device
    engine: EngineKind
    observed: bool = False  # the test started it without the fixture
    first_test: bool = True  # start-up is judged with this test
    shares_process: bool = False  # it lives in pytest's, with what earlier tests left there
    indirect_work: bool = False  # some ran in its sub-objects, generators, coroutines or threads

    fraction: float | None = None
    budget_bytes: int | None = None
    peak_bytes: int = 0  # all that it held at once: KV cache, graphs, memory outside torch
    weights_bytes: int = 0
    unregistered_bytes: int = 0  # the part of that which is neither parameter nor buffer
    activation_bytes: int = 0
    kv_cache_bytes: int | None = None
    kv_cache_blocks: int | None = None
    kv_cache_tokens: int | None = None
    stated_kv_cache_bytes: int | None = None  # an explicit size, which replaces the fraction
    outside_torch_bytes: int = 0
    driver_bytes: int = 0  # the part of that which was there before the engine's budget began
    graph_bytes: int = 0
    unowned_bytes: int = 0  # what the rest of its process keeps, and what a child of it takes
    fragmentation_bytes: int | None = None  # None without a caching allocator

    phases: tuple[Phase, ...] = ()
    places: dict[str, Place] | None = None  # by name; None in a report of format 1
    stacks: tuple[Stack, ...] = ()
    compiled_stacks: tuple[str, ...] = ()  # found, but inside a graph
    concurrent_stacks: tuple[str, ...] = ()  # ran, but never without another thread's layers
    sizing: Sizing | None = None
    requests: Requests | None = None
    calls: tuple[Call, ...] = ()
    calling_threads: int = 1  # of the test's, whose calls may or may not overlap
    refusals: tuple[Refusal, ...] | None = None  # None in a report of format 1 or 2
    occupancy: tuple[Occupancy, ...] = ()
    least_others_bytes: int | None = None  # of the device, whenever it looked
    beside: Sizes = field(default_factory=dict)  # the most that each other owner in the test held
    headroom: Sizes = field(default_factory=dict)  # by phase, where it shared the device with them
    patches: tuple[str, ...] = ()  # in its process, that can change what is allocated
    loader: Loader | None = None
    workspaces: Workspaces | None = None
    sleep: Sleep | None = None
    teardown: Teardown | None = None
    host: dict[str, HostMemory] | None = None  # by moment; None in an older report
    workload: Workload | None = None  # None where the engine is not to be taken to its limits
    strays: tuple[Stray, ...] | None = None  # None where only one device is visible

    raised: str | None = None  # what ended its start-up
    died: str | None = None  # what an engine's worker raised while it served
    errors: tuple[str, ...] = ()  # measurements that could not be made
    notes: tuple[str, ...] = ()  # how a figure was come by, where that is not the usual way
    context: dict[str, str] = field(default_factory=dict)  # library versions and input sizes
    code: dict[str, str] = field(default_factory=dict)  # where its packages were imported from

    @property
    def key(self) -> str:
        """Names this instance and rank among those of its test."""
        return instance_key(self.name, self.rank)

    @property
    def is_engine(self) -> bool:
        """Whether its start-up has an engine's phases, from `init` to `warm_up`."""
        return self.engine in ("vllm", "other")

    @property
    def is_instance(self) -> bool:
        return self.engine not in ("test", "child")

    def kv_cache_in(self, phase: Phase) -> int:
        if phase.kv_cache_bytes is not None:
            return phase.kv_cache_bytes
        is_early = phase.name in ("init", "load", "profile_run", "graph_estimate")
        return 0 if is_early else self.kv_cache_bytes or 0

    def phase(self, name: PhaseName) -> Phase | None:
        return next((phase for phase in self.phases if phase.name == name), None)


def instance_key(name: str, rank: int) -> str:
    return f"{name} (rank {rank})" if rank else name


def name_and_rank(key: str) -> tuple[str, int]:
    ranked = re.fullmatch(r"(.*) \(rank (\d{1,9})\)", key, re.DOTALL)
    return (ranked[1], int(ranked[2])) if ranked else (key, 0)


def without_requests(profile: Profile) -> Profile:
    return replace(
        profile,
        phases=tuple(phase for phase in profile.phases if phase.name != "requests"),
        stacks=tuple(stack for stack in profile.stacks if stack.phase != "requests"),
        requests=None,
        calls=(),
        refusals=profile.refusals and tuple(r for r in profile.refusals if r.phase not in SERVING),
        occupancy=tuple(each for each in profile.occupancy if each.phase not in SERVING),
        sleep=None,
        host=profile.host and {at: m for at, m in profile.host.items() if at.startswith(START_UP)},
    )
