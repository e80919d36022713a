"""An engine that is not vLLM, through the public `Probe` alone."""

import re

import pytest
import torch

from pytest_memprofile import MemprofileError, Probe
from tests.project import ROOT

EXAMPLE = "examples/own_engine"
FIRST, SECOND = "small engine", "small engine-2"


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="torch is not a CUDA build")
def test_the_example_passes_and_fails_with_the_two_original_bugs(project):
    project.copy_examples()
    healthy = project.update(EXAMPLE, device="virtual:cuda:2GiB")
    assert healthy.status == 0
    for check in ("layer_growth", "neighbour", "fraction", "kv_floor", "teardown"):
        assert healthy.verdict("test_two_engines", check, SECOND)["status"] == "pass"
    failures = project.gate(EXAMPLE, "--with-bugs", device="virtual:cuda:2GiB").failures(
        "test_two_engines"
    )
    assert failures >= {("layer_growth", SECOND), ("neighbour", SECOND)}
    assert FIRST not in {instance for check, instance in failures if check != "headroom"}


def test_the_example_imports_nothing_private():
    source = (ROOT / EXAMPLE / "engine.py").read_text()
    assert re.findall(r"pytest_memprofile\S* import .*", source) == [
        "pytest_memprofile import Probe"
    ]


def started(*phases):
    probe = Probe(object(), "engine", fraction=0.5)
    for name in phases:
        with probe.phase(name):
            pass
    return probe


def test_outside_a_gated_run_it_only_does_the_work():
    probe = started("init", "load", "warm_up")
    assert probe.step(divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError), probe.closing():
        probe.step(divmod, 7, 0)


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda: started("load"), "'load' is not the next phase"),
        (lambda: started("init", "init"), "each once"),
        (lambda: started("init", "load", "loading"), "they are init, load"),
        (lambda: started("init", "load").step(int), "after the phase warm_up"),
        (lambda: started("init", "load").sized_kv_cache(1), "just after the phase profile_run"),
        (lambda: Probe(object(), "engine", fraction=90), "at most 1"),
        (lambda: Probe(object(), "engine", fraction=1, rank=1), "the same engine_id"),
    ],
)
def test_misuse_is_named(misuse, complaint):
    with pytest.raises(MemprofileError, match=complaint):
        misuse()
