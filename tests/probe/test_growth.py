"""What the checks make of real models: partial growth, concurrency, caches and cycles."""

import asyncio
import collections
import functools
import gc
import logging
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.upgrade import upgraded
from pytest_memprofile._processes import link
from pytest_memprofile._verdicts import judge
from tests.gallery.toys import Encoder, KiB, MiB, after_each, block_of


def verdict(check, profile, baseline=None):
    baselines = {profile.key: baseline} if baseline else {}
    return next(v for v in judge([profile], baselines, Policy()) if v.check == check)


def as_released(profile, now=None):
    """The entry that the first release would have stored, as a later run reads it."""
    stacks = tuple(replace(stack, mean_growth_bytes_per_layer=None) for stack in profile.stacks)
    entry = figures_of(replace(profile, stacks=stacks, places=None, refusals=None))
    return upgraded({profile.key: entry}, [now or profile])[profile.key]


class Retaining(nn.Linear):
    def forward(self, x, kept, size):
        kept.append(block_of(size))
        return super().forward(x)


class Net(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.sizes, self.layers = sizes, nn.ModuleList(Retaining(64, 64) for _ in sizes)

    @torch.no_grad()
    def forward(self, x):
        kept = []
        for layer, size in zip(self.layers, self.sizes, strict=True):
            x = layer(x, kept, size)

    async def generate(self, x):
        kept = []
        for layer, size in zip(self.layers, self.sizes, strict=True):
            x = layer(x, kept, size).detach()
            await asyncio.sleep(0)


def one_pass(watch, sizes):
    model = Net(sizes)
    return watch(model, lambda: model(torch.rand(4, 64)))


@pytest.mark.parametrize("at_fault", [range(0, 24, 2), range(1, 24, 5), range(19, 24)], ids=str)
@pytest.mark.parametrize("cache", [0, 64 * KiB])
def test_growth_in_some_layers_fails_and_names_them(watch, at_fault, cache):
    healthy = one_pass(watch, [cache] * 24)
    faulty = one_pass(watch, [cache + MiB * (n in at_fault) for n in range(24)])
    assert verdict("layer_growth", healthy, figures_of(healthy)).status == "pass"
    assert verdict("layer_growth", faulty, figures_of(faulty)).status == "pass"
    found = verdict("layer_growth", faulty, figures_of(healthy))
    assert found.status == "fail"
    assert f"each: {', '.join(f'layers.{n}' for n in at_fault)}\n" in found.message
    assert verdict("peak", faulty, as_released(healthy, faulty)).status == "fail"


def test_growth_that_spreads_to_all_layers_fails(watch):
    baseline = figures_of(one_pass(watch, [MiB] * 15 + [0] * 9))
    assert verdict("layer_growth", one_pass(watch, [MiB] * 24), baseline).status == "fail"


def test_the_mean_of_uneven_layers_is_not_yet_recorded_in_format_1(watch):
    profile = one_pass(watch, [MiB, 64 * KiB, 64 * KiB] * 8)
    assert verdict("layer_growth", profile, as_released(profile)).status == "pass"
    assert "layers (mean)" in verdict("baseline", profile, as_released(profile)).message


@pytest.mark.parametrize("size", [0, 256 * KiB])
@pytest.mark.parametrize("attempt", range(3))
def test_threads_show_the_growth_of_one_pass(watch, size, attempt):
    model = Net([size] * 8)

    def run():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: model(torch.rand(2048, 64)), range(16)))

    (stack,) = watch(model, run).stacks
    assert (stack.growth_bytes_per_layer, stack.mean_growth_bytes_per_layer) == (size, size)


@pytest.mark.parametrize("size", [0, 256 * KiB])
def test_interleaved_tasks_show_the_growth_of_one_pass(watch, size):
    model = Net([size] * 8)

    async def run():
        await asyncio.gather(*(model.generate(torch.rand(256, 64)) for _ in range(4)))

    assert watch(model, lambda: asyncio.run(run())).stacks[0].growth_bytes_per_layer == size


def test_threads_that_need_each_other_go_on_and_warn(watch, monkeypatch):
    monkeypatch.setattr("pytest_memprofile._probe.exclusive_pass._WAIT_SECONDS", 0.05)
    model, barrier = Encoder(8, depth=4), threading.Barrier(2)
    after_each(model.blocks, lambda *_: barrier.wait(60))

    def run():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(model.encode, [2, 2]))

    assert verdict("layer_growth", watch(model, run)).status == "warn"


HELD = {
    "attribute": lambda: block_of(4 * MiB),
    "nested": lambda: {"keys": [collections.deque([block_of(2 * MiB)]), block_of(2 * MiB)]},
    "closure": lambda: functools.partial(print, block_of(4 * MiB)),
    "views": lambda: block_of(4 * MiB).chunk(4),
    "sparse": lambda: torch.ones(MiB // 4, dtype=torch.float64).to_sparse(),
    "packed": lambda: torch.ao.nn.quantized.dynamic.Linear(2048, 2048),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", HELD)
def test_watch_counts_all_that_the_module_holds(watch, form):
    model = nn.Identity()
    model.held = HELD[form]()
    profile = watch(model, print)
    assert 4 * MiB <= profile.weights_bytes < 4 * MiB + 64 * KiB
    without = figures_of(watch(nn.Identity(), print))
    assert verdict("peak", profile, without).status == "fail"
    registered = replace(without, weights_bytes=profile.weights_bytes - profile.unregistered_bytes)
    (old,) = upgraded(
        {profile.key: replace(registered, places=None, refused_bytes=None)}, [profile]
    ).values()
    assert verdict("peak", profile, old).status == "pass"


class Lru(collections.OrderedDict):
    def __init__(self, capacity, evicts=True):
        super().__init__()
        self.capacity, self.evicts = capacity, evicts

    def append(self, value):
        self[object()] = value
        if self.evicts and len(self) > self.capacity:
            self.popitem(last=False)


class Memo:
    def __init__(self, size):
        self.get = functools.lru_cache(size)(lambda key: self.pending.pop())

    def append(self, value):
        self.pending = [value]
        self.get(object())


class Pending:
    def __init__(self):
        self.max_length, self.waiting = 2048, []

    def append(self, value):
        self.waiting.append(value)


class Both:
    def __init__(self):
        self.recent, self.history = collections.deque(maxlen=100), {"all": []}

    def append(self, value):
        self.recent.append(value)
        self.history["all"].append(value)


class Cached(nn.Module):
    def __init__(self, cache, make):
        super().__init__()
        self.cache, self.make, self.max_tokens = cache, make, 2048

    def encode(self):
        self.cache.append(value := self.make(128 * KiB))
        return value


def served(watch, cache, make=block_of, each=lambda result: None):
    model = Cached(cache, make)
    return watch(model, lambda: [each(model.encode()) for _ in range(32)])


def serve(*args):
    return verdict("request_leak", served(*args))


def outcome(profile):
    """Against a baseline with no growth, and then against its own."""
    flat = replace(figures_of(profile), rates={})
    found = [verdict("request_leak", profile, each) for each in (flat, figures_of(profile))]
    statuses = {("pass", "pass"): "quiet", ("fail", "pass"): "held", ("fail", "fail"): "leak"}
    return statuses[found[0].status, found[1].status], found[0].message


CACHES = {
    "list": (list, "leak"),
    "deque": (lambda: collections.deque(maxlen=100), "held"),
    "full deque": (lambda: collections.deque(maxlen=4), "quiet"),
    "limit beyond all memory": (lambda: collections.deque(maxlen=10**9), "leak"),
    "lru_cache": (lambda: Memo(100), "held"),
    "lru_cache without a size": (lambda: Memo(None), "leak"),
    "own class": (lambda: Lru(100), "held"),
    "beside a prompt's limit": (Pending, "leak"),
    "that never evicts": (lambda: Lru(20, evicts=False), "leak"),
}


@pytest.mark.parametrize("make", [block_of, bytearray], ids=["device", "host"])
@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_is_told_from_a_leak_by_its_holder(watch, cache, make):
    build, status = CACHES[cache]
    found, text = outcome(served(watch, build(), make))
    assert found == status
    assert status == "quiet" or "held by cache" in text


@pytest.mark.parametrize("make", [block_of, bytearray], ids=["device", "host"])
def test_a_bounded_cache_does_not_excuse_a_second_holder(watch, make):
    found = serve(watch, Both(), make)
    assert (found.status, "history" in found.message) == ("fail", True)


@pytest.mark.parametrize("make", [block_of, bytearray], ids=["device", "host"])
@pytest.mark.parametrize(("limit", "status"), [(1, "pass"), (None, "fail")])
def test_a_fixtures_outputs_leak_only_if_the_model_keeps_them_too(
    watch, monkeypatch, make, limit, status
):
    outputs = []
    monkeypatch.setattr(link, "test_objects", lambda: {"outputs": outputs})
    cache = collections.deque(maxlen=limit)
    assert serve(watch, cache, make, outputs.append).status == status


class OnItsClass:
    values = None

    def append(self, value):
        self.values.append(value)


@pytest.mark.parametrize("make", [block_of, bytearray], ids=["device", "host"])
@pytest.mark.parametrize("tool", ["mock", "log"])
@pytest.mark.parametrize(("limit", "status"), [(1, "pass"), (None, "fail")])
def test_what_only_a_tool_of_the_test_holds_is_no_leak(
    watch, monkeypatch, caplog, make, tool, limit, status
):
    monkeypatch.setattr(OnItsClass, "values", collections.deque(maxlen=limit))
    log = functools.partial(logging.getLogger(__name__).warning, "%.0s")
    assert serve(watch, OnItsClass(), make, mock.Mock() if tool == "mock" else log).status == status


@pytest.mark.parametrize(("make", "count"), [(block_of, 32), (bytearray, 1000)])
@pytest.mark.parametrize(("limit", "status"), [(8, "quiet"), (None, "held")])
def test_a_leak_in_small_steps_is_seen(watch, make, count, limit, status):
    model = Cached(collections.deque(maxlen=limit), lambda size: make(KiB))
    found, text = outcome(watch(model, lambda: [model.encode() is None for _ in range(count)]))
    assert found == status
    assert status == "quiet" or "held by cache" in text


def test_a_fixture_that_is_the_engine_around_the_model_does_leak(watch, monkeypatch):
    model, history = nn.Identity(), []
    monkeypatch.setattr(link, "test_objects", lambda: {"engine": (model, history)})
    profile = watch(model, lambda: [history.append(model(block_of(MiB))) for _ in range(20)])
    assert verdict("request_leak", profile).status == "fail"


def test_a_peak_of_garbage_names_the_cycle_though_it_has_been_collected(watch):
    model = nn.Identity()

    def run(cyclic):
        for _ in range(8):
            request = [model(block_of(MiB))]
            request.append(request if cyclic else None)
        del request
        gc.collect()

    healthy, faulty = (watch(model, functools.partial(run, cyclic)) for cyclic in (False, True))
    assert "break the cycle" in verdict("peak", faulty, figures_of(healthy)).message
    larger = watch(model, lambda: block_of(8 * MiB))
    assert "reference cycle" not in verdict("peak", larger, figures_of(healthy)).message


class Keeping(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make, self.kept = make, []

    def forward(self):
        self.kept.append(self.make())

    def shutdown(self):
        self.kept.clear()


def keeping(watch, make, *last_calls):
    model = Keeping(make)
    return watch(model, lambda: [call(model) for call in [Keeping.__call__] * 32 + [*last_calls]])


@pytest.mark.parametrize("make", [lambda: block_of(24 * KiB), lambda: bytearray(MiB)])
def test_growth_that_a_last_call_frees_is_held_to_the_baseline(watch, make):
    ending = (lambda model: model.shutdown(),) * 2
    healthy, faulty = (keeping(watch, each, *ending) for each in (int, make))
    assert verdict("request_leak", faulty, figures_of(faulty)).status == "pass"
    found = verdict("request_leak", faulty, figures_of(healthy))
    assert (found.status, found.needs_baseline) == ("fail", True)
    assert "last calls frees it" in found.message


def test_a_kept_exception_is_named_as_the_holder_of_its_frames_tensors(watch):
    def caught():
        try:
            padded = block_of(MiB)
            raise ValueError(len(padded))
        except ValueError as error:
            return error

    assert "by kept[...].__traceback__" in verdict("request_leak", keeping(watch, caught)).message


def test_a_threads_local_is_named_as_a_holder_with_the_line_that_called_numpy(watch):
    def collect(jobs):
        results = []
        while jobs.get():
            results.append(np.ones(MiB, np.uint8))
            jobs.task_done()

    jobs = queue.Queue()
    threading.Thread(target=collect, args=(jobs,), daemon=True).start()
    found = verdict("request_leak", keeping(watch, lambda: jobs.put(1) or jobs.join()))
    jobs.put(0)
    assert (found.status, found.needs_baseline) == ("fail", False)
    assert "collect()'s local results" in found.message
    assert "test_growth.py" in found.message
