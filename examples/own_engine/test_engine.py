"""Two small engines share a card.

    pytest examples/own_engine --memprofile-update --memprofile-device virtual:cuda:2GiB

That passes. With --memprofile --with-bugs, it fails `layer_growth` and `neighbour`.
"""

import pytest
import torch

from examples.own_engine.engine import WIDTH, Engine, Worker

pytestmark = pytest.mark.skipif(
    not torch.accelerator.is_available(), reason="needs a GPU or an NPU, real or virtual"
)


class WithBugs(Worker):
    def taken(self):
        free, total = self.memory.mem_get_info()
        return total - free  # the whole device's, and so its neighbour's too

    def forward(self, tokens, caches):
        return len(self.model(self.empty(tokens, WIDTH), caches))  # autograd is recording


def test_two_engines(with_bugs):
    second_worker = WithBugs if with_bugs else Worker
    with Engine(0.15) as first, Engine(0.6, worker_class=second_worker) as second:
        assert [first.prefill(512), second.prefill(2048)] == [512, 2048]
