"""Made-up profiles, for testing the checks as the pure functions that they are."""

from dataclasses import replace

from pytest_memprofile._data.places import Line, Place
from pytest_memprofile._data.profile import (
    Device,
    Phase,
    Profile,
    Reach,
    Scenario,
    Sizing,
    Stack,
    Step,
    Workload,
)
from pytest_memprofile._data.sizes import GiB, MiB

WEIGHTS, ACTIVATION, CACHE = 14 * GiB, 2 * GiB, 16 * GiB
BUDGET = WEIGHTS + ACTIVATION + CACHE


def engine(mode="virtual", **changes):
    """A healthy engine at half of a 64 GiB device."""
    device = Device("made-up", 64 * GiB, mode)
    healthy = Profile(
        name="engine",
        pid=1,
        device=device.label,
        device_info=device,
        engine="vllm",
        fraction=0.5,
        budget_bytes=BUDGET,
        peak_bytes=BUDGET,
        weights_bytes=WEIGHTS,
        activation_bytes=ACTIVATION,
        kv_cache_bytes=CACHE,
        phases=phases(),
        refusals=(),
        stacks=(Stack("layers", "profile_run", 32, 0),),
        sizing=Sizing(WEIGHTS + ACTIVATION, WEIGHTS + ACTIVATION, 0, 0),
    )
    return replace(healthy, **changes)


def phases(load=0, profile_run=0, requests=0):
    """The healthy engine's phases, with their peaks raised by so much."""
    serving = WEIGHTS + CACHE
    return (
        Phase("load", 0, WEIGHTS + load, WEIGHTS),
        Phase("profile_run", WEIGHTS, WEIGHTS + ACTIVATION + profile_run, WEIGHTS),
        Phase("kv_cache", WEIGHTS, serving, serving),
        Phase("requests", serving, serving + ACTIVATION + requests, serving),
    )


MLP, BIAS = "model.py: MLP.forward: up = linear", "attention.py: forward: bias = empty"


def workload(prefill=0, decode=0, sampler=0, **changes):
    """The healthy engine at its limits, with each kind of step raised by so much at `BIAS`."""

    def step(kind, own, more):
        places = {MLP: own, **({BIAS: more} if more else {})}
        return Step(kind, WEIGHTS + CACHE + own + more, places)

    healthy = Workload(
        engine_id="one",
        state="run",
        scenarios=(
            Scenario("a full step", "llm.generate(long)", (step("prefill", ACTIVATION, prefill),)),
            Scenario(
                "the most sequences",
                "llm.generate(many)",
                (step("decode", 64 * MiB, decode), step("sampler", GiB, sampler)),
            ),
        ),
        reach=(Reach("tokens in a step", 8192, 8192),),
        kept={},
        idle_kv_blocks=0,
        places={BIAS: Place(BIAS, Line("attention.py", 7, "forward"))},
    )
    return replace(healthy, **changes)
