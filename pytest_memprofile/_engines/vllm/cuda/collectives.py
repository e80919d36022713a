"""NCCL's stand-in. A collective's result is allocated by its caller, so each returns at once.

What NCCL takes for itself is stated, with the rest of the memory outside torch.
"""

import collections
import importlib
from typing import Any

from pytest_memprofile._patching import Function, replacing, wrapping


def _without_nccl(backend: Any) -> Any:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers "fake"
    return backend.replace("nccl", "fake") if isinstance(backend, str) else backend


@wrapping("torch.distributed", "init_process_group")
def _world(initialise: Function, backend: Any = None, *args: Any, **options: Any) -> Any:
    from torch.distributed.rendezvous import rendezvous

    backend = _without_nccl(backend)
    if backend == "fake" and options.get("init_method"):
        # Some releases of torch would make up a store too, on which gloo's groups cannot meet.
        place = options.pop("init_method"), options["rank"], options["world_size"]
        options["store"], *_ = next(rendezvous(*place))
    return initialise(backend, *args, **options)


@wrapping("torch.distributed", "new_group")
def _group(new_group: Function, *args: Any, **options: Any) -> Any:
    if "backend" in options:
        options["backend"] = _without_nccl(options["backend"])
    return new_group(*args, **options)


@wrapping("torch.distributed", "all_to_all_single")
def _exchange_nothing(exchange: Function, output: Any, *args: Any, **options: Any) -> Any:
    """torch's backend for absent ranks would copy parts, and crashes on some of unequal size."""
    if not output.is_cuda:
        return exchange(output, *args, **options)
    return exchange(output[:0], output[:0], async_op=options.get("async_op", False))


def _succeed(*_: object) -> int:
    return 0


def _open_nccl(library: Any, *_: object) -> None:
    library._funcs = collections.defaultdict(lambda: _succeed)


PATCHES = (
    _world,
    _group,
    _exchange_nothing,
    replacing(
        "vllm.distributed.device_communicators.pynccl_wrapper", "NCCLLibrary.__init__", _open_nccl
    ),
)
