"""A small engine that is not vLLM: a worker process, a profile run and a paged KV cache.

The lines with `probe` are all that the gate needs. Without --memprofile they do nothing.
"""

import multiprocessing
from contextlib import AbstractContextManager

import torch
from torch import nn

from pytest_memprofile import Probe

WIDTH, LAYERS, BLOCK_TOKENS = 1024, 6, 16
BLOCK_BYTES = LAYERS * 2 * BLOCK_TOKENS * WIDTH * torch.float16.itemsize


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys_and_values = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden, cache):
        pairs = self.keys_and_values(hidden)
        if cache is not None:
            cache[: len(hidden)].copy_(pairs)
        return hidden + self.down(self.up(hidden).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, hidden, caches):
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden = layer(hidden, cache)
        return hidden


class Worker:
    def __init__(self, fraction, most_tokens):
        self.probe = probe = Probe(self, "small engine", fraction=fraction)
        with probe.phase("init"):
            self.device = torch.accelerator.current_accelerator()
            self.memory = torch.get_device_module(self.device)
            self.free_at_first, total = self.memory.mem_get_info()
        with probe.phase("load"), self.device:
            self.model = Model().half()
        with probe.phase("profile_run"):
            self.forward(most_tokens, [None] * LAYERS)
        available = int(fraction * total) - self.taken()
        probe.sized_kv_cache(available)
        with probe.phase("kv_cache"):
            shape = available // BLOCK_BYTES * BLOCK_TOKENS, 2 * WIDTH
            self.caches = [self.empty(*shape) for _ in range(LAYERS)]
        with probe.phase("warm_up"):
            self.forward(1, self.caches)

    def taken(self):
        """Since its first look. The allocator still holds the profile run's memory."""
        return self.free_at_first - self.memory.mem_get_info()[0]

    def empty(self, *shape):
        return torch.empty(shape, dtype=torch.float16, device=self.device)

    @torch.inference_mode()
    def forward(self, tokens, caches):
        return len(self.model(self.empty(tokens, WIDTH), caches))

    def serve(self, connection):
        while tokens := connection.recv():
            connection.send(self.probe.step(self.forward, tokens, self.caches))
        with self.probe.closing():
            self.model = self.caches = None


def run_worker(worker_class, connection, *arguments):
    worker = worker_class(*arguments)
    connection.send("ready")
    worker.serve(connection)


class Engine(AbstractContextManager):
    def __init__(self, fraction, most_tokens=2048, worker_class=Worker):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = worker_class, theirs, fraction, most_tokens
        self._process = context.Process(target=run_worker, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._connection.recv()

    def prefill(self, tokens):
        self._connection.send(tokens)
        return self._connection.recv()

    def __exit__(self, *_):
        if self._process.is_alive():
            self._connection.send(0)
        self._process.join()
