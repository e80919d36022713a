"""A stand-in for vLLM's GPU worker: its methods and its arithmetic, on torch's CUDA allocator.

It is for what only a vendor's allocator shows, since vLLM's kernels do not run on the stand-in
driver. A case subclasses it, and `serve` runs it under the real probe in a process of its own.
"""

import contextlib
import ctypes
import gc
import math
import multiprocessing
import os
from types import SimpleNamespace

import torch
from torch import nn

from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._devices.spec import active_spec
from pytest_memprofile._engines.vllm.probe import WorkerProbe

ACTIVATION, WEIGHTS, GRAPHS = 200 * MiB, 100 * MiB, 120 * MiB
TOKENS = 64


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def take_from_driver(size):
    malloc = ctypes.CDLL("libcuda.so.1").cudaMalloc
    assert malloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size)) == 0


class Layer(nn.Module):
    def forward(self, hidden):
        return hidden.clone()


class Model(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = nn.Parameter(block(weights), requires_grad=False)
        self.layers = nn.Sequential(*(Layer() for _ in range(4)))

    def forward(self, scratch=MiB):
        block(scratch)
        return self.layers(block(MiB))


class Runner:
    def capture_model(self):
        torch.cuda.empty_cache()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            block(GRAPHS)

    def profile_cudagraph_memory(self):
        return GRAPHS


class Worker:
    rank, runner = 0, Runner
    fraction, blocks_override = 0.5, None

    def __init__(self):
        self.vllm_config = SimpleNamespace(
            quant_config=None,
            instance_id=os.environ["PYTEST_CURRENT_TEST"],
            kv_transfer_config=None,
            parallel_config=SimpleNamespace(data_parallel_rank=0),
            model_config=SimpleNamespace(
                model="engine",
                dtype="uint8",
                max_model_len=TOKENS,
                multimodal_config=None,
                enforce_eager=False,
            ),
            cache_config=SimpleNamespace(
                gpu_memory_utilization=self.fraction,
                resolved_gpu_memory_utilization=self.fraction or 1.0,
                num_gpu_blocks_override=self.blocks_override,
            ),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=TOKENS, max_num_seqs=16),
        )

    def pool(self, tag):
        return contextlib.nullcontext()

    def init_device(self):
        torch.cuda.set_device(0)
        self.free_at_first, self.total = torch.cuda.mem_get_info()
        self.model_runner = self.runner()

    def load_model(self):
        with self.pool("weights"):
            self.model_runner.model = Model(WEIGHTS)

    def get_model(self):
        return self.model_runner.model

    def determine_available_memory(self):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self.get_model()(ACTIVATION)
        torch.cuda.empty_cache()
        used = self.free_at_first - torch.cuda.mem_get_info()[0]
        used += torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        self.cudagraph_memory_estimate = self.model_runner.profile_cudagraph_memory()
        if os.environ.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") != "0":
            used += self.cudagraph_memory_estimate
        share = self.vllm_config.cache_config.resolved_gpu_memory_utilization
        return math.ceil(self.total * share) - used

    def initialize_from_config(self, config):
        with self.pool("kv_cache"):
            self.kv_cache = block(config.kv_cache_tensors[0].size)

    def compile_or_warm_up_model(self):
        self.model_runner.capture_model()

    def execute_model(self, scheduled):
        for request in scheduled.scheduled_new_reqs:
            self.on_request(request)
        self.get_model()(ACTIVATION)

    def sample_tokens(self, grammar):
        pass

    def on_request(self, request):
        pass

    def shutdown(self):
        pass

    # What follows is the engine's part, and the user's.

    def start(self):
        self.init_device()
        self.load_model()
        self.available = self.determine_available_memory()
        blocks = self.blocks_override or self.available // MiB
        tensors = [SimpleNamespace(size=blocks * MiB)]
        self.initialize_from_config(
            SimpleNamespace(kv_cache_tensors=tensors, num_blocks=blocks, kv_cache_groups=[])
        )
        self.compile_or_warm_up_model()

    def requests(self, count, *, at_once=1):
        for first in range(0, count, at_once):
            self.execute_model(SimpleNamespace(scheduled_new_reqs=range(first, first + at_once)))

    def use(self):
        self.requests(2)


def serve(kind):
    def run():
        gc.freeze()  # as vLLM does, which makes each collection quick
        worker = kind()
        WorkerProbe(worker, active_spec())
        worker.start()
        worker.use()
        worker.shutdown()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0
