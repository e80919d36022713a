"""A parallel engine in one process: one rank stands for all those that hold the same shapes."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from pytest_memprofile._patching import replacing, wrapping

_log = logging.getLogger("vllm.memprofile")  # so that it stands among the engine's own lines
_stands_for_replicas = False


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
    has_others = parallel_config.world_size > 1 or _stands_for_replicas
    return has_others and parallel_config.distributed_executor_backend == "uni"


def configure(parallel_config: Any) -> None:
    if parallel_config.world_size > 1 and parallel_config.distributed_executor_backend != "uni":
        parallel_config.distributed_executor_backend = "uni"
        _log.info("Dry run: rank 0 stands for all %d ranks.", parallel_config.world_size)


def stand_for_stage(vllm_config: Any, stage: int) -> None:
    """Has this process start as the first rank of a pipeline stage, in the first replica.

    All replicas are taken to run the same batches, as they do at start-up and at their limits.
    """
    global _stands_for_replicas
    parallel = vllm_config.parallel_config
    parallel.distributed_executor_backend = "uni"
    if parallel.data_parallel_size > 1 and vllm_config.model_config.is_moe:
        _stands_for_replicas, parallel.data_parallel_rank_local = True, 0
        _all_reduce.apply()
        _cpu_all_reduce.apply()
    else:  # as vLLM does: replicas of a dense model know nothing of each other
        parallel.data_parallel_size = parallel.data_parallel_size_local = 1
    rank = stage * parallel.world_size // parallel.pipeline_parallel_size

    @wrapping("vllm.v1.executor.uniproc_executor", "UniProcExecutor._distributed_args")
    def place(find: Callable[..., Any], executor: Any) -> tuple[str, int, int]:
        address, _, device = find(executor)
        return address, rank, device

    place.apply()
    _without_other_stages.apply()
    _stages_like_this_one.apply()
    _plan_for_like_stages.apply()


@wrapping("vllm.v1.engine.core", "get_pipeline_stages", "==0.35.*")
def _stages_like_this_one(find: Callable[..., Any], vllm_config: Any, caches: list[Any]) -> Any:
    """Only a KV connector reads the others."""
    return find(vllm_config, caches * vllm_config.parallel_config.world_size)


@wrapping("vllm.v1.engine.core", "plan_kv_cache", ">=0.36")
def _plan_for_like_stages(
    plan: Callable[..., Any], vllm_config: Any, layers: list[Any], memory: list[int], *rest: Any
) -> Any:
    stages = vllm_config.parallel_config.pipeline_parallel_size
    for_scheduler, for_workers = plan(vllm_config, layers * stages, memory * stages, *rest)
    return for_scheduler, for_workers[:1]


_send_nothing = replacing(
    "vllm.distributed.pp_transport", "NcclTransport.send", lambda *_: None, ">=0.36"
)


@wrapping("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_worker")
def _without_other_stages(
    init_worker: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any
) -> None:
    """What the stage before would send goes into the runner's own buffer, so that is given."""
    init_worker(wrapper, *args, **kwargs)
    worker = weakref.proxy(wrapper.worker)

    def receive(*_: Any, **__: Any) -> Any:
        return dict(worker.model_runner.intermediate_tensors.tensors), [], []

    if worker.parallel_config.pipeline_parallel_size > 1:
        group = "vllm.distributed.parallel_state"
        replacing(group, "GroupCoordinator.irecv_tensor_dict", receive).apply()
        replacing(group, "GroupCoordinator.isend_tensor_dict", lambda *_, **__: []).apply()
        os.environ["VLLM_PP_TRANSPORT"] = "nccl"  # the other maps its peer's memory
        _send_nothing.apply()


def _as_from_like_replicas(table: Any) -> Any:
    """Replicas agree on a batch by summing tables in which each has filled its own column."""
    return table.copy_(table[..., :1].clone().expand_as(table))


@wrapping("torch.distributed", "all_reduce")
def _all_reduce(all_reduce: Callable[..., Any], tensor: Any, *args: Any, **options: Any) -> Any:
    from vllm.distributed import parallel_state

    replicas = parallel_state._DP
    groups = (replicas.cpu_group, replicas.device_group) if replicas else ()
    if options.get("group") in groups and tensor.shape[-1:] == (replicas.world_size,):
        return _as_from_like_replicas(tensor)
    return all_reduce(tensor, *args, **options)


_cpu_all_reduce = replacing(
    "vllm.distributed.parallel_state",
    "GroupCoordinator.cpu_all_reduce_",
    lambda _, table: _as_from_like_replicas(table),
    ">=0.35",
)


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
