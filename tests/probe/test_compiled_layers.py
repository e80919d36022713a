"""Layers that only a custom operator gives a sign of, as vLLM's attention does."""

import pytest
import torch
from torch import nn

from pytest_memprofile._engines.vllm.ascend.like_graphs import structure_of
from pytest_memprofile._engines.vllm.graph_lines import _in_this_checkout
from pytest_memprofile._meters import sites
from pytest_memprofile._probe.layers import running

x = torch.rand(128, 128)
parts = []

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@torch.library.custom_op("memprofile_tests::attend", mutates_args=())
def attend(x: torch.Tensor, layer: int, kind: str) -> torch.Tensor:
    if running.log:
        running.log.reach(parts[layer], kind)
    return x.clone()


attend.register_fake(lambda x, layer, kind: torch.empty_like(x))


class Layer(nn.Module):
    def __init__(self, number, kind, keeps):
        super().__init__()
        self.number, self.kind, self.keeps = number, kind, keeps
        self.attention = nn.Identity()

    def forward(self, x):
        # The other kind of layer has a larger temporary alive at its operator.
        gate = x.repeat(4, 1) if self.kind == "linear" else x
        x = attend(x, self.number, self.kind) + gate[:128]
        if self.keeps:
            self.wide = x.double()
        return x


class Decoder(nn.Module):
    def __init__(self, kinds, keeps):
        super().__init__()
        self.layers = nn.ModuleList(Layer(n, kind, keeps) for n, kind in enumerate(kinds))
        parts[:] = [layer.attention for layer in self.layers]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def measure(watch, kinds, keeps):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = torch.compile(Decoder(kinds, keeps), backend=backend, fullgraph=True)
    profile = watch(model, lambda: model(x))
    assert (len(graphs), profile.compiled_stacks) == (1, ())
    (stack,) = profile.stacks
    assert stack.compiled
    return stack


@pytest.mark.parametrize("kinds", [["full"] * 8, ["linear", "linear", "full"] * 4])
def test_healthy_layers_do_not_grow(watch, kinds):
    stack = measure(watch, kinds, keeps=False)
    assert (stack.growth_bytes_per_layer, stack.mean_growth_bytes_per_layer) == (0, 0)


def test_a_tensor_kept_by_each_layer_is_growth_and_has_its_holder(watch):
    stack = measure(watch, ["full"] * 8, keeps=True)
    assert stack.growth_bytes_per_layer == 2 * x.nbytes
    assert stack.kept[0].tensor == "[128, 128] float64"
    assert stack.kept[0].holder.endswith(".wide")


def test_a_cached_graphs_lines_are_found_in_this_checkout():
    frame = _in_this_checkout("torch/nn/init.py", "/elsewhere/torch/nn/init.py", 7, "zeros_")
    assert frame == (nn.init.__file__, 7, "zeros_")
    assert _in_this_checkout("gone/a.py", "/elsewhere/a.py", 7, "f").filename == "/elsewhere/a.py"


def test_a_generated_line_stands_for_the_line_that_was_traced(monkeypatch):
    traced, caller = sites.Frame("/m/mlp.py", 7, "forward"), sites.Frame("/m/run.py", 3, "run")
    monkeypatch.setitem(sites.generated_from, "<graph 1>", {20: [traced]})
    assert sites.site_among([("<graph 1>", 20, "forward"), caller]) == (traced, caller)
    assert sites.site_among([("<graph 1>", 21, "forward"), caller]) == (caller, None)


def test_graphs_are_alike_only_if_just_their_names_differ():
    def structure(source, given=x):
        function = eval(source)
        return structure_of(torch.fx.symbolic_trace(function), [given, given])

    first = structure("lambda a, b: (a * 2 - b).relu()")
    assert structure("lambda c, d: (c * 2 - d).relu()") == first
    assert structure("lambda a, b: (b * 2 - a).relu()") != first
    assert structure("lambda a, b: (a * 3 - b).relu()") != first
    assert structure("lambda a, b: (a * 2 - b).relu()", x.half()) != first
    assert structure("lambda a, b: (a * 2 - b).relu()", x[:64]) != first
    assert structure("lambda a, b: (a * torch.ones(1) - b).relu()") is None
