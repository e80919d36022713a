"""A watched model does all that it does unwatched."""

import copy
import inspect
import pickle
from unittest import mock

import cloudpickle
import pytest
import torch
from torch import nn

from tests.gallery.toys import Encoder, after_each

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
x = torch.rand(2, 8)

TOOLS = {
    "trace": lambda model: torch.jit.trace(model, x),
    "script": torch.jit.script,
    "export": lambda model: torch.export.export(model, (x,)).module(),
    "strict export": lambda model: torch.export.export(model, (x,), strict=True).module(),
    "fx": torch.fx.symbolic_trace,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cloudpickle": lambda model: pickle.loads(cloudpickle.dumps(model)),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tools_give_the_same_model(watch, tool):
    model, made = Encoder(8, depth=4), []
    profile = watch(model, lambda: (made.append(TOOLS[tool](model)), model.encode(2)))
    assert torch.equal(made[0](x), model(x))
    assert profile.errors == ()
    assert [(type(s.growth_bytes_per_layer), s.path) for s in profile.stacks] == [(int, "blocks")]


@pytest.mark.parametrize("tool", ["copy", "deepcopy", "pickle"])
def test_a_copy_has_nothing_of_ours(watch, tool):
    model, made = Encoder(8, depth=4), []
    watch(model, lambda: made.append(TOOLS[tool](model)))
    assert [set(vars(part)) for part in made[0].modules()] == [
        set(vars(part)) for part in model.modules()
    ]


def test_a_copy_keeps_a_forward_that_the_program_had_replaced(watch):
    model, calls, made = Encoder(8, depth=4), [], []
    after_each(model.blocks, lambda *_: calls.append(1))
    watch(model, lambda: made.append(copy.deepcopy(model)))
    made[0](x)
    assert len(calls) == 4


@pytest.mark.parametrize("replacement", [lambda _, x: x * 0, mock.Mock(return_value=x * 0)])
def test_a_patched_class_is_obeyed_and_measured(watch, replacement):
    model, sums = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), []

    def run():
        with mock.patch.object(nn.Linear, "forward", replacement):
            sums.append(model(x).abs().sum())

    assert watch(model, run).stacks
    assert sums == [0]


def test_a_patch_that_ends_after_the_watch_leaves_a_working_model(watch):
    model = Encoder(8, depth=4)
    expected, patch = model(x), mock.patch.object(model.blocks[0], "forward")
    watch(model, patch.start)
    patch.stop()
    assert torch.equal(model(x), expected)


def test_methods_keep_their_kind_and_signature(watch):
    class Server(nn.Module):
        def stream(self, prompt):
            yield prompt

        async def generate(self, prompt): ...

    server = Server()

    def run():
        assert list(server.stream("a")) == ["a"]
        assert inspect.isgeneratorfunction(server.stream)
        assert inspect.iscoroutinefunction(server.generate)
        assert list(inspect.signature(server.generate).parameters) == ["prompt"]

    assert watch(server, run).requests.count == 1
