"""Real vLLM in a dry run, under the gate."""

import re

import pytest

from pytest_memprofile._data.sizes import GiB
from tests.engines.suites import write_suite

pytestmark = pytest.mark.vllm

EXAMPLE = "test_profile_run_keeps_nothing_per_block"
SMALL_MODELS = """
def test_smollm(memprofile):
    ask(memprofile.vllm(SMOLLM, **{**SMALL, "load_format": "auto"}))

def test_qwen2_5_vl(memprofile, tmp_path):
    memprofile.vllm(small_qwen2_5_vl(tmp_path), **{**SMALL, **ONE_IMAGE})

def test_experts(memprofile, tmp_path):
    ask(memprofile.vllm(small_qwen3_moe(tmp_path), **SMALL))
"""


@pytest.fixture
def example(project):
    project.copy_examples()
    flags = ("examples/dry_run", "--memprofile-dry-run")
    return lambda size, *more: project.gate(*flags, *more, device=f"virtual:{size}")


def vision_blocks(run):
    return next(s for s in run.instance(EXAMPLE)["stacks"] if s["path"] == "visual.blocks")


def test_the_7b_model_under_autograd_keeps_what_it_kept_on_an_npu(example):
    run = example("80GiB", "--with-bugs", "--memprofile-no-limits")
    assert run.status == 1
    assert "autograd is recording" in run.verdict(EXAMPLE, "layer_growth")["message"]
    assert 1.2 * GiB <= vision_blocks(run)["growth_bytes_per_layer"] <= 1.35 * GiB
    assert "(dry run)" in run.instance(EXAMPLE)["device"]


@pytest.mark.slow
def test_on_a_smaller_device_it_names_the_block_at_which_memory_ran_out(example):
    message = example("32GiB", "--with-bugs").verdict(EXAMPLE, "layer_growth")["message"]
    assert re.search(r"in visual\.blocks\.\d+: OutOfMemoryError", message)
    assert "autograd is recording" in message


@pytest.mark.slow
def test_the_healthy_7b_model_passes(example):
    run = example("80GiB")
    assert (run.status, vision_blocks(run)["growth_bytes_per_layer"]) == (0, 0)


@pytest.mark.slow
def test_a_dry_run_agrees_with_one_that_computes(project):
    write_suite(project, SMALL_MODELS)
    computed, dry = (
        project.check(*flags, "--memprofile-no-limits", device="virtual:4GiB")
        for flags in ([], ["--memprofile-dry-run"])
    )
    assert (computed.status, dry.status) == (0, 0)
    for test in ("test_smollm", "test_qwen2_5_vl", "test_experts"):
        for figure in ("weights_bytes", "kv_cache_bytes"):
            expected = computed.instance(test)[figure]
            assert dry.instance(test)[figure] == pytest.approx(expected, rel=0.01), (test, figure)
