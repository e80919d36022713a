"""A rename in vLLM is an error of the measurement, and never ends one in silence."""

from types import SimpleNamespace

import pytest
import torch

from pytest_memprofile._engines.vllm import releases
from pytest_memprofile._line_log import marks

RENAMED = """
    from types import SimpleNamespace
    from pytest_memprofile._engines.vllm import hooks
    from tests.engines.look_alike import GRAPHS, Worker, serve

    class NewRequests(Worker):
        def execute_model(self, scheduled):
            pass

        def use(self):
            self.execute_model(SimpleNamespace(arrivals=[0]))

    class Capture(Worker):
        def runner(self):
            self.vllm_config.model_config.enforce_eager = False
            return SimpleNamespace(profile_cudagraph_memory=lambda: GRAPHS)

        def compile_or_warm_up_model(self):
            pass

    def test_scheduled_new_reqs(): serve(NewRequests)
    def test_capture_model(): serve(Capture)

    def test_sample_tokens(monkeypatch):
        monkeypatch.delattr(Worker, "sample_tokens")
        hooks._attach(SimpleNamespace(worker=Worker()))
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="torch is not a CUDA build")
def test_each_fails_its_test_by_name(project):
    project.write("test_it.py", RENAMED)
    run = project.check(device="virtual:cuda:3GiB")
    for name in ("scheduled_new_reqs", "capture_model", "sample_tokens"):
        verdict = run.verdict(f"test_{name}", "measurement")
        assert (verdict["status"], name in verdict["message"]) == ("error", True)


def worker(*, eager, **methods):
    config = SimpleNamespace(model_config=SimpleNamespace(enforce_eager=eager))
    return SimpleNamespace(vllm_config=config, model_runner=SimpleNamespace(**methods))


def test_only_an_eager_engine_may_lack_the_method_that_captures_graphs():
    assert releases.captures_graphs(worker(eager=False, capture_model=int))
    assert not releases.captures_graphs(worker(eager=True))
    with pytest.raises(AttributeError, match="no capture_model"):
        releases.captures_graphs(worker(eager=False, record_graphs=int))


def test_torch_has_the_function_by_which_old_graphs_are_noticed():
    patch = marks._note_old_graph
    assert (patch.module, patch.optional) == ("torch.compiler", True)
    with patch.applied():
        patched = getattr(torch.compiler, patch.name)
    assert patched is not getattr(torch.compiler, patch.name)
