"""Workers that are healthy as they stand. With FAULT=1, those that read it have their fault."""

import contextlib
import importlib
import multiprocessing
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from pytest_memprofile._data.sizes import KiB, MiB
from pytest_memprofile._engines.vllm import serving
from tests.engines.look_alike import (
    GRAPHS,
    WEIGHTS,
    Model,
    Runner,
    Worker,
    block,
    serve,
    take_from_driver,
)

FAULT = os.environ.get("FAULT") == "1"
CASES = {}


def case(kind):
    CASES[kind.__name__] = kind
    return kind


@case
class DefaultFraction(Worker):
    fraction = None

    def determine_available_memory(self):
        # As when the cache turns out not to be extensible.
        self.vllm_config.cache_config.resolved_gpu_memory_utilization = 0.6
        return super().determine_available_memory()


@case
class BuffersForEachGroup(Worker):
    """As vllm-ascend lays out Whisper's two kinds of attention."""

    def _scale_kv_cache_memory_for_multi_group(self, available):
        return available // 2

    def determine_available_memory(self):
        return self._scale_kv_cache_memory_for_multi_group(super().determine_available_memory())

    def initialize_from_config(self, config):
        groups = 3 if FAULT else 2
        self.kv_cache = [block(config.kv_cache_tensors[0].size) for _ in range(groups)]


@case
class Extensible(Worker):
    def initialize_from_config(self, config):
        self.model_runner.extensible_kv_cache = SimpleNamespace(physical_bytes=0)

    def map(self, size):
        cache = self.model_runner.extensible_kv_cache
        take_from_driver(size - cache.physical_bytes)
        cache.physical_bytes = size

    def compile_or_warm_up_model(self):
        self.map(100 * MiB)
        super().compile_or_warm_up_model()

    def extend_kv_cache(self, num_blocks):
        self.map(num_blocks * MiB)

    def start(self):
        super().start()
        self.extend_kv_cache(1400 if FAULT else 500)


@case
class TrialKvCache(Worker):
    class runner(Runner):
        def profile_cudagraph_memory(self):
            block(600 * MiB)
            torch.cuda.empty_cache()
            return GRAPHS


@case
class PinnedSegment(Worker):
    def load_model(self):
        super().load_model()
        block(300 * MiB)
        self.small = block(30 * MiB)  # cut from the segment that has just been freed


@case
class EarlyRuntime(Worker):
    def __init__(self):
        torch.zeros(1, device="cuda")
        super().__init__()


@case
class KeepsFromItsConstructor(Worker):
    def __init__(self):
        self.early = block((8 if FAULT else 4) * MiB)
        super().__init__()


@case
class TemporaryInSetUp(Worker):
    def init_device(self):
        super().init_device()
        block((8 if FAULT else 4) * MiB)


@case
class IdleCacheBeforeCapture(Worker):
    def compile_or_warm_up_model(self):
        block(GRAPHS + 40 * MiB)
        super().compile_or_warm_up_model()


@case
class SetAside(Worker):
    class runner(Runner):
        def profile_cudagraph_memory(self):
            return 0 if FAULT else GRAPHS


@case
class NeverSetAside(Worker):
    class runner(Runner):
        def profile_cudagraph_memory(self):
            return 0

    def load_model(self):  # a lighter model gives the cache more, and is no fault
        self.model_runner.model = Model(WEIGHTS // 2 if FAULT else WEIGHTS)


@case
class EstimateTurnedOff(Worker):
    def init_device(self):
        os.environ["VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"] = "0"
        super().init_device()


@case
class TransientInEstimate(Worker):
    class runner(Runner):
        def profile_cudagraph_memory(self):
            return GRAPHS + FAULT * 64 * MiB


@case
class WorkspacePerGraph(Worker):
    class runner(Runner):
        def capture_model(self):
            super().capture_model()
            self.workspaces = {size: block(16 * MiB) for size in range(12 * FAULT)}


@case
class ColdCompileCache(Worker):
    def load_model(self):
        super().load_model()
        counts = {"num_inductor_compiles" if FAULT else "num_compiled_artifacts_loaded": 1}
        counter = SimpleNamespace(compilation_counter=SimpleNamespace(**counts))
        sys.modules["vllm.compilation.counter"] = counter
        self.autotuning = block(FAULT * 64 * MiB)


@case
class BlocksOverride(Worker):
    blocks_override = 64

    def initialize_from_config(self, config):
        super().initialize_from_config(config)
        self.second_copy = self.kv_cache.clone() if FAULT else None


@case
class SamplerWarmUp(Worker):
    def sample_tokens(self, size):
        block(size)

    def compile_or_warm_up_model(self):
        super().compile_or_warm_up_model()
        self.sample_tokens(500 * MiB)


@case
class Draft(Worker):
    def load_model(self):
        super().load_model()
        draft = Model(MiB)
        self.model_runner.drafter, self.outputs = SimpleNamespace(model=draft), []
        for layer in draft.layers if FAULT else ():
            layer.register_forward_hook(lambda *call: self.outputs.append(call[-1]))

    def on_request(self, request):
        self.model_runner.drafter.model()


@case
class LeakOutsideTorch(Worker):
    def on_request(self, request):
        if FAULT or request < 2:
            take_from_driver(2 * MiB)

    def use(self):
        self.requests(24)


@case
class GrowingNeighbour(Worker):
    def __init__(self):
        super().__init__()
        self.line, other_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        context.Process(target=grow_when_told, args=(other_end,), daemon=True).start()
        self.on_request(0)

    def on_request(self, request):
        self.line.send(2 * MiB)
        self.line.recv()

    def use(self):
        self.requests(24)


class Batched(Worker):
    at_once = 96

    def use(self):
        self.done = {}
        self.requests(96, at_once=self.at_once)

    def on_request(self, request):
        self.done[request if FAULT else 0] = self.leftover()


@case
class OneBatchOnHost(Batched):
    def leftover(self):
        return bytearray(64 * KiB)


@case
class OneBatchOnDevice(Batched):
    def leftover(self):
        return block(64 * KiB)


@case
class LeakInEachBatch(Batched):
    at_once = 16

    def on_request(self, request):
        if request % self.at_once == 0:
            self.done[request if FAULT else 0] = block(MiB)


class WithSleepMode(Worker):
    """On vLLM's own sleep allocator."""

    @property
    def allocator(self):
        from vllm.device_allocator.cumem import CuMemAllocator

        return CuMemAllocator.get_instance()

    def pool(self, tag):
        return self.allocator.use_memory_pool(tag)

    def sleep(self, level):
        self.allocator.sleep(offload_tags=())

    def wake_up(self, tags=None):
        self.allocator.wake_up(tags)

    def reload_weights(self, size):
        torch.empty(size, dtype=torch.uint8, device="cuda")


@case
class TemporaryInSleepPool(WithSleepMode):
    def load_model(self):
        with self.pool("weights"):
            self.model_runner.model = Model(WEIGHTS)
            block(300 * MiB)


@case
class WeightUpdate(WithSleepMode):
    def use(self):
        self.sleep(2)
        self.wake_up(["weights"])
        self.reload_weights((500 if FAULT else 400) * MiB)  # more than the profile run took
        self.wake_up(["kv_cache"])
        self.requests(2)


@case
class WeightUpdateWhileAwake(Worker):
    def reload_weights(self):
        block(400 * MiB)

    def use(self):
        self.reload_weights()


@case
class SleepCycles(WithSleepMode):
    def wake_up(self, tags=None):
        super().wake_up(tags)
        self.streams = [*(self.streams if FAULT else ()), block(MiB)]

    def use(self):
        self.streams = []
        for _ in range(8):
            self.sleep(1)
            self.wake_up()


def grow_when_told(line):
    torch.cuda.mem_get_info()
    with contextlib.suppress(EOFError):
        while True:
            line.send(take_from_driver(line.recv()))


@pytest.fixture(scope="module")
def neighbour():
    """Another process on the device, for an engine to be wrongly charged for."""
    importlib.import_module("torch._dynamo")  # or each fork would, at its first snapshot
    line, other_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=grow_when_told, args=(other_end,))
    process.start()
    line.send(300 * MiB)
    line.recv()
    yield
    process.kill()
    process.join()


class OutputProcessor:
    def __init__(self):
        self.states = {}


class FrontEnd:
    """In pytest's process, apart from its worker."""

    def __init__(self):
        self.vllm_config, self.output_processor = Worker().vllm_config, OutputProcessor()

    def generate(self, requests):
        for request in requests:
            serving.front_end_queues(self)
            self.output_processor.states[request if FAULT else 0] = bytearray(256 * KiB)
        serving.stepped(self.output_processor)


@case
class FrontEndApart(Worker):
    batches = tuple([request] for request in range(24))


@case
class FrontEndApartInOneBatch(Worker):
    batches = (range(48),)


@pytest.mark.parametrize("name", CASES)
def test_worker(neighbour, name):
    if issubclass(CASES[name], WithSleepMode):
        pytest.importorskip("vllm.device_allocator.cumem")  # once, and not in each fork
        pytest.importorskip("vllm.platforms").current_platform  # noqa: B018
    serve(CASES[name])
    front_end = FrontEnd()
    for batch in getattr(CASES[name], "batches", ()):
        front_end.generate(batch)
