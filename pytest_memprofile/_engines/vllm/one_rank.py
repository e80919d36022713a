"""Tensor parallel in one process: every rank holds the same shapes, so rank 0 stands for all."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from pytest_memprofile._patching import replacing, wrapping

_log = logging.getLogger("vllm.memprofile")  # so that it stands among the engine's own lines


def stands_for_all(vllm_config: Any) -> bool:
    """Stages and replicas differ, a load balancer moves experts between ranks, and each rank of a
    KV connector talks to a peer of its own."""
    parallel = vllm_config.parallel_config
    return (
        parallel.pipeline_parallel_size == parallel.data_parallel_size == 1
        and parallel.distributed_executor_backend != "external_launcher"
        and not parallel.enable_eplb
        and vllm_config.kv_transfer_config is None
    )


def is_alone(parallel_config: Any) -> bool:
    return bool(
        parallel_config.world_size > 1 and parallel_config.distributed_executor_backend == "uni"
    )


def configure(parallel_config: Any) -> None:
    if parallel_config.world_size > 1 and parallel_config.distributed_executor_backend != "uni":
        parallel_config.distributed_executor_backend = "uni"
        _log.info("Dry run: rank 0 stands for all %d ranks.", parallel_config.world_size)


@contextlib.contextmanager
def other_ranks_absent() -> Iterator[None]:
    """Process groups made inside have their full size, and wait for nobody."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  registers the backend

    with contextlib.ExitStack() as patches:
        for patch in (_world, _group, _one_node, _no_queue):
            patches.enter_context(patch.applied())
        yield


def _alone(backend: str | None) -> str:
    """The virtual NPU's HCCL answers for absent ranks itself, and takes its buffers as usual."""
    return "hccl" if backend == "hccl" else "fake"


@wrapping("torch.distributed", "init_process_group")
def _world(initialise: Callable[..., None], backend: str, **options: Any) -> None:
    from torch._C._distributed_c10d import HashStore

    place = {name: options[name] for name in ("world_size", "rank")}
    initialise(_alone(backend), store=HashStore(), **place)


@wrapping("torch.distributed", "new_group")
def _group(new_group: Callable[..., Any], ranks: Any = None, *_: Any, **options: Any) -> Any:
    if options.get("backend") == "hccl":
        return new_group(ranks, **options)
    return new_group(ranks, backend=_alone(options.get("backend")))


_one_node = replacing("vllm.distributed.parallel_state", "_node_count", lambda *_: 1)
_no_queue = replacing(
    "vllm.distributed.device_communicators.shm_broadcast",
    "MessageQueue.create_from_process_group",
    lambda *_, **__: None,
)
