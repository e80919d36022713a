"""Tensor parallel in one process: every rank holds the same shapes, so rank 0 stands for all."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist

_log = logging.getLogger("vllm.memprofile")  # so that it stands among the engine's own lines


def configure(parallel_config: Any) -> None:
    if parallel_config.world_size > 1 and parallel_config.distributed_executor_backend != "uni":
        parallel_config.distributed_executor_backend = "uni"
        _log.info("Dry run: rank 0 stands for all %d ranks.", parallel_config.world_size)


@contextlib.contextmanager
def other_ranks_absent() -> Iterator[None]:
    """Process groups made inside have their full size, and wait for nobody."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_alone(*_: Any, world_size: int, rank: int, **__: Any) -> None:
        init_process_group("fake", store=FakeStore(), world_size=world_size, rank=rank)

    with (
        mock.patch.object(dist, "init_process_group", init_alone),
        mock.patch.object(dist, "new_group", lambda ranks=None, *_, **__: new_group(ranks)),
        mock.patch.object(parallel_state, "_node_count", return_value=1),
        mock.patch.object(MessageQueue, "create_from_process_group", return_value=None),
    ):
        yield
