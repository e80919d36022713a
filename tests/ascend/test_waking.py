"""A wake-up that does not fit, in pytest's own process, where an abort would end the run."""

import pytest

from pytest_memprofile._data.sizes import GiB

pytestmark = pytest.mark.ascend

SUITE = """
import pytest, torch
from tests.models import *

@pytest.fixture
def llm(memprofile, tmp_path):
    return memprofile.vllm(
        small_qwen3(tmp_path), enable_sleep_mode=True, enforce_eager=True,
        additional_config={"weight_nz_mode": 0}, gpu_memory_utilization=0.6, **DUMMY,
    )

def half_the_card():
    return torch.empty(2 << 30, dtype=torch.uint8, device="npu")

def test_no_room(memprofile, llm):
    llm.sleep(1)
    with memprofile.start(half_the_card, name="trainer"):
        free = torch.npu.mem_get_info()[0]
        with pytest.raises(torch.OutOfMemoryError, match="Waking up needs"):
            llm.wake_up()
        assert torch.npu.mem_get_info()[0] >= free

def test_room_for_the_weights_alone(llm):
    llm.sleep(1)
    held = half_the_card()
    llm.wake_up(tags=["weights"])
    del held
    torch.npu.empty_cache()
    llm.wake_up(tags=["kv_cache"])

def test_the_card_is_free_again():
    torch.npu.empty_cache()
    assert torch.npu.mem_get_info()[0] > 3 << 30
"""


@pytest.fixture(scope="module")
def run(module_project):
    module_project.write("test_engine.py", SUITE)
    options = "--memprofile-dry-run", "--memprofile-no-limits", "--show-capture=no", "-rA"
    return module_project.check(*options, device="virtual:910b3:4GiB")


def test_it_raises_and_counts_though_the_test_caught_it(run):
    assert run.test("test_no_room")["body_passed"]
    (refusal,) = run.instance("test_no_room", "small-qwen3")["refusals"]
    assert refusal["free_bytes"] < 2 * GiB < refusal["size_bytes"]
    verdict = run.verdict("test_no_room", "out_of_memory", "small-qwen3")
    assert verdict["status"] == "fail"
    assert "trainer" in verdict["message"]


def test_only_what_is_woken_must_fit(run):
    assert run.outcomes()["test_room_for_the_weights_alone"] == "passed"


def test_a_closed_engine_gives_its_pools_back(run):
    assert run.passed("test_the_card_is_free_again")
