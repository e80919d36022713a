"""The newest vLLM release, which has only the V2 model runner."""

import pytest

from tests.engines.suites import write_suite

pytestmark = pytest.mark.newest

SUITE = """
def test_text(memprofile):
    llm = memprofile.vllm(SMOLLM, **{**SMALL, "load_format": "auto"})
    assert "Paris" in ask(llm, "The capital of France is")

def test_two(memprofile, qwen3):
    first, second = (memprofile.vllm(qwen3, process="separate", **SMALL) for _ in range(2))
    assert first.profile.kv_cache_bytes == second.profile.kv_cache_bytes

def test_retention(memprofile, qwen3):
    memprofile.vllm(qwen3, name="llm", worker_cls="keeping.Worker", **SMALL)
"""
WORKER = """
from pytest_memprofile._engines.vllm.generic.worker import VirtualWorker
from tests.gallery import toys

class Worker(VirtualWorker):
    def load_model(self, **options):
        super().load_model(**options)
        toys.after_each(self.get_model().model.layers, toys.keep_on_module)
"""


def test_the_gate(project):
    write_suite(project, SUITE)
    project.write("keeping.py", WORKER)
    run = project.check("-o", "memprofile_max_layer_growth=16 KiB", device="virtual:4GiB")
    assert run.outcomes() == {
        "test_text": "passed",
        "test_two": "passed",
        "test_retention": "failed",
    }
    assert run.failures("test_retention") == {("layer_growth", "llm")}
    for check in ("fraction", "neighbour", "layer_growth", "teardown"):
        assert run.verdict("test_text", check)["status"] == "pass"
    instance = run.instance("test_text")
    assert instance["peak_bytes"] == pytest.approx(instance["budget_bytes"], rel=0.01)


def test_a_dry_run(project):
    write_suite(project, "def test_it(memprofile, qwen3): memprofile.vllm(qwen3, **SMALL)")
    run = project.check("--memprofile-dry-run", device="virtual:h100")
    assert run.status == 0
    assert run.instance("test_it")["kv_cache_bytes"] > 30 * 2**30
