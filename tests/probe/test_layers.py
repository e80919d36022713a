import copy
import inspect
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_memprofile._errors import MemprofileError
from tests.gallery.toys import Block, Encoder, KiB, MiB, after_each, block_of

x = torch.rand(128, 128)


def growth(profile):
    return {stack.path: stack.growth_bytes_per_layer for stack in profile.stacks}


def leak(layers, size=64 * KiB):
    hoard = []
    after_each(layers, lambda layer, output: hoard.append(block_of(size)))


class Chain(nn.Module):
    """Calls its blocks in turn, whatever holds them."""

    def __init__(self, times=1, **parts):
        super().__init__()
        self.times = times
        for name, part in parts.items():
            self.add_module(name, part)
        self.order = [module for module in self.modules() if isinstance(module, Block)]

    @torch.no_grad()
    def forward(self, x):
        for block in self.order * self.times:
            x = block(x)
        return x


def blocks():
    return [Block(128) for _ in range(4)]


HOLDERS = {
    "held": lambda: Chain(held=nn.ModuleList(blocks())),
    "keyed": lambda: Chain(keyed=nn.ModuleDict(zip("abcd", blocks(), strict=True))),
    "ordered": lambda: Chain(ordered=nn.Sequential(*blocks())),
    "a..d": lambda: Chain(**dict(zip("abcd", blocks(), strict=True))),
    "shared": lambda: Chain(times=4, shared=Block(128)),
    "repeated": lambda: Chain(times=4, repeated=nn.ModuleList([Block(128)] * 4)),
}


@pytest.mark.parametrize("path", HOLDERS)
def test_a_stack_is_found_whatever_holds_it(watch, path):
    model = HOLDERS[path]()
    assert growth(watch(model, lambda: model(x))) == {path: 0}
    leak(model.order)
    assert growth(watch(model, lambda: model(x))) == {path: 64 * KiB}


def test_nested_stacks_are_each_measured(watch):
    model = nn.Sequential(*(Encoder(depth=3) for _ in range(3)))
    leak(model[1].blocks)
    found = growth(watch(model, torch.no_grad()(lambda: model(x))))
    assert found == {"Sequential": 0, "0.blocks": 0, "1.blocks": 64 * KiB, "2.blocks": 0}


def test_a_view_is_said_to_keep_its_whole_base(watch):
    model = Encoder(32, depth=6)
    after_each(model.blocks, lambda layer, _: setattr(layer, "head", block_of(64 * KiB)[:8]))
    (kept,) = watch(model, model.encode).stacks[0].kept
    assert (kept.tensor, kept.total_bytes) == ("base of a [8] uint8", 64 * KiB)


def test_twenty_runs_give_identical_figures(watch):
    model = Encoder()
    profiles = [watch(model, model.encode) for _ in range(20)]
    assert profiles[0].activation_bytes > 0
    assert len({repr(replace(profile, requests=None)) for profile in profiles}) == 1


def test_the_worst_of_several_passes_counts(watch):
    model, hoard, passes = Encoder(), [], []
    after_each(model.blocks, lambda *_: len(passes) == 5 and hoard.append(block_of(64 * KiB)))
    profile = watch(model, lambda: [passes.append(model.encode()) for _ in range(9)])
    assert growth(profile) == {"blocks": 64 * KiB}
    assert profile.requests.count == 9


def test_a_pass_that_raises_still_has_its_diagnosis(watch):
    model = Encoder(depth=32)
    leak(model.blocks, 100 * MiB)
    (stack,) = watch(model, model.encode, raises=torch.OutOfMemoryError).stacks
    assert (stack.growth_bytes_per_layer, stack.raised_in) == (100 * MiB, "blocks.10")
    assert stack.kept[0].total_bytes == 100 * MiB


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_keeps_one_input_a_layer(watch, reentrant):
    model = Encoder()

    def step():
        hidden = x.clone().requires_grad_()
        for block in model.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=reentrant, preserve_rng_state=False)
        hidden.sum().backward()

    assert growth(watch(model, step)) == {"blocks": x.nbytes}


@pytest.fixture
def graphs():
    """The graphs that torch.compile hands to its backend."""
    seen = []
    torch.compiler.reset()
    yield seen, lambda graph, inputs: seen.append(graph) or graph
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_keeps_its_one_graph_and_is_not_measured(watch, graphs):
    seen, backend = graphs
    model = torch.compile(Encoder(depth=3), backend=backend, fullgraph=True)
    model(x)
    profile = watch(model, lambda: model(x))
    assert (len(seen), profile.stacks, profile.compiled_stacks) == (1, (), ("blocks",))
    assert profile.activation_bytes > 0


def test_compiling_a_function_over_a_watched_model_breaks_no_graph(watch, graphs):
    seen, backend = graphs
    model = Encoder(depth=3)
    compiled = torch.compile(lambda x: model(x) + 1, backend=backend, fullgraph=True)
    assert watch(model, lambda: compiled(x)).stacks == ()
    assert len(seen) == 1


def test_layers_compiled_one_by_one_are_measured_from_outside(watch, graphs):
    model = Encoder(depth=4)
    for block in model.blocks:
        block.compile(backend=graphs[1], fullgraph=True)
    assert growth(watch(model, lambda: model(x)))["blocks"] > x.nbytes  # autograd is on


@pytest.mark.parametrize("keeping", [(3, 6, 9), (2, 7, 11), (8, 9, 10, 11)])
def test_the_layer_that_is_explained_is_one_that_keeps_memory(watch, keeping):
    layers = nn.ModuleList(Block(128) for _ in range(12))
    model, hoard = Chain(layers=layers), []
    after_each([layers[n] for n in keeping], lambda layer, output: hoard.append(output.double()))

    def run():
        first_input = x.clone()
        model(first_input)

    (stack,) = watch(model, run).stacks
    assert [kept.tensor for kept in stack.kept] == ["[128, 128] float64"]
    assert list(stack.growth_by_layer) == [f"layers.{n}" for n in keeping]


def test_watching_leaves_the_model_as_it_was(watch):
    model, seen = Encoder(), {}
    expected = model(x)

    def run():
        seen.update(output=model(x), twin=copy.deepcopy(model))
        seen["signature"] = list(inspect.signature(model.forward).parameters)

    watch(model, run)
    assert torch.equal(seen["output"], expected)
    assert seen["signature"] == ["x"]
    assert not any("forward" in vars(module) for module in model.modules())
    nn.init.zeros_(seen["twin"].blocks[0].norm.weight)
    assert not torch.equal(seen["twin"](x), expected)


def test_the_probes_own_record_stays_bounded_over_requests(watch):
    model = nn.Identity()
    requests = watch(model, lambda: [model(x) is x for _ in range(20_000)]).requests
    assert requests.count == 20_000
    assert len(requests.served) <= 64


def test_only_a_module_can_be_watched(watch):
    with pytest.raises(MemprofileError, match=r"use memprofile\.start"):
        watch(object(), print)


def test_an_output_that_is_kept_through_a_view_has_that_holder(watch):
    model = Chain(layers=nn.ModuleList(Block(128) for _ in range(6)))
    after_each(model.layers, lambda layer, output: setattr(layer, "last", output[-1]))
    (stack,) = watch(model, lambda: model(x)).stacks
    assert stack.kept[0].holder.endswith(".last")
