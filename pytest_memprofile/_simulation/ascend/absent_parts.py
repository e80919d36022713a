"""Stand-ins, in a dry run, for parts that only CANN can build.

They allocate the results that vllm-ascend reads. What else the real ones take is left out.
"""

import functools
from typing import TYPE_CHECKING, Any

from pytest_memprofile._patching import provide_module
from pytest_memprofile._simulation.ascend import kv_pools, xlite
from pytest_memprofile._simulation.refusals import add_note

if TYPE_CHECKING:
    from torch import Tensor


def provide_packages() -> None:
    provide_module("flash_attn_npu_v3", flash_attn_with_kvcache=_flash_attention)
    provide_module("mooncake")
    provide_module("mooncake.engine", TransferEngine=_TransferEngine)
    kv_pools.provide_packages()
    xlite.provide_package()


def provide_310p_operators() -> None:
    """The extension on PyPI is A2's. One that was built for a 310P keeps its own."""
    import torch

    for operator in (npu_causal_conv1d_310, npu_recurrent_gated_delta_rule_310):
        if not hasattr(torch.ops._C_ascend, operator.__name__):
            setattr(torch.ops._C_ascend, operator.__name__, operator)


@functools.cache
def _note(part: str) -> None:
    add_note(f"a stand-in took the place of {part}, whose own buffers are left out")


def _flash_attention(q: "Tensor", k_cache: "Tensor", v_cache: "Tensor", **_: object) -> "Tensor":
    _note("flash_attn_npu_v3")
    return q.new_zeros((*q.shape[:-1], v_cache.shape[-1]))


def npu_causal_conv1d_310(x: "Tensor", *_: object, **__: object) -> "Tensor":
    _note("the 310P's linear attention")
    return x.new_zeros(x.shape)


def npu_recurrent_gated_delta_rule_310(
    query: "Tensor", key: "Tensor", value: "Tensor", *_: object, **__: object
) -> "Tensor":
    return value.new_zeros(value.shape)


class _TransferEngine:
    """Moves KV blocks between caches that exist already, and a dry run's hold no values."""

    def __init__(self) -> None:
        _note("Mooncake's transfer engine")

    def get_rpc_port(self) -> int:
        return 1  # only names this engine to its peers

    def get_engine(self) -> "_TransferEngine":
        return self

    def _succeed(self, *_: Any) -> int:
        return 0

    initialize = register_memory = unregister_memory = disconnect_all_peers = _succeed
    batch_register_memory = batch_transfer_sync_read = batch_transfer_sync_write = _succeed
