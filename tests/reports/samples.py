"""Made-up profiles, judged by the real checks, for the tests of everything right of the probe."""

from dataclasses import replace

from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Device, Phase, Profile, Retained, Sizing, Stack
from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._verdicts import judge

VIRTUAL = Device("virtual", 4 * GiB, "virtual")
NPU = Device("Ascend910B3", 61 * GiB, "hardware")

HOSTILE_NAMES = [
    "<script>document.title='owned'</script>",
    '"><img src=x onerror=alert(1)>',
    "</details></pre></table>",
    "a | b \\| c",
    "`tick` ``` fence",
    "two\nlines\r\n# heading",
    "::error file=x::owned",
    "x\n::error::owned",
    "x ##[error]owned",
    "视觉编码器",
    "@someone #1 :smile: [link](x) *bold* &amp; 100%0A",
    "\x1b[2J\x00\u202eevil\u2028\ufffe",
    "lone \udce9 surrogate",
]


def encoder(name="vit", *, growth=0, weights=8 * MiB, device=VIRTUAL, **changes):
    """A watched module of 8 layers that keeps `growth` bytes after each."""
    peak = weights + 2 * MiB + 8 * growth
    kept = Retained(1, growth, "[256, 1024] float32", "mlp", "model.py:40", "Encoder.cache")
    stack = Stack(
        "blocks",
        "requests",
        8,
        growth,
        "steady" if growth else "flat",
        tuple(weights + growth * layer for layer in range(1, 9)),
        kept=(kept,) if growth else (),
    )
    profile = Profile(
        name=name,
        pid=4321,
        device=device.label,
        device_info=device,
        engine="watch",
        peak_bytes=peak,
        weights_bytes=weights,
        activation_bytes=peak - weights,
        phases=(Phase("requests", weights, peak, weights),),
        stacks=(stack,),
        context={"torch": "2.13.0"},
    )
    return replace(profile, **changes)


def engine(name="llm", *, activation=100 * MiB, excess=0, **changes):
    """An engine with a quarter of the device, which passes its budget by `excess` bytes."""
    budget, weights = 1 * GiB, 256 * MiB
    cache = budget - weights - activation + excess
    profile = encoder(
        name,
        weights=weights,
        engine="vllm",
        fraction=0.25,
        budget_bytes=budget,
        peak_bytes=budget + excess,
        activation_bytes=activation,
        kv_cache_bytes=cache,
        phases=(
            Phase("load", 0, weights + 20 * MiB, weights),
            Phase("profile_run", weights, weights + activation, weights),
            Phase("kv_cache", weights, weights + cache, weights + cache),
        ),
        stacks=(Stack("model.layers", "profile_run", 30, 0, "flat", (weights,) * 30),),
        sizing=Sizing(weights + activation, weights + activation, 0, 0, {"requested": budget}),
    )
    return replace(profile, **changes)


def record(test_id="tests/test_x.py::test_a", *profiles, against=None, **changes):
    """A gated test. Its baselines come from the profiles in `against`, by default its own."""
    profiles = profiles or (encoder(),)
    baselines = {p.key: figures_of(p) for p in (profiles if against is None else against)}
    verdicts = judge(profiles, baselines, Policy())
    result = TestRecord(
        id=test_id,
        outcome="failed" if any(verdict.fails for verdict in verdicts) else "passed",
        path=test_id.partition("::")[0],
        line=7,
        instances=profiles,
        verdicts=verdicts,
        baselines=baselines,
    )
    return replace(result, **changes)


def regression(test_id="tests/test_x.py::test_grows", name="vit", growth=1 * MiB, **changes):
    return record(test_id, encoder(name, growth=growth), against=[encoder(name)], **changes)


def report(*records, **changes):
    return Report(tests=records, **changes)


def hostile_report(name):
    """The name is everywhere that a user's text can be."""
    grown = encoder(name, growth=1 * MiB, notes=(name,), context={name: name})
    over = engine(f"{name}2", excess=200 * MiB)
    test = record(f"tests/test_x.py::test_a[{name}]", grown, over, against=[encoder(name), over])
    return report(test, replace(test, id=name, path=name), problems=(name,))
