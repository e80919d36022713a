"""Stands in for fla_npu, the linear-attention kernels that vllm-ascend imports and PyPI lacks.

Each function allocates the results that vllm-ascend reads. They hold zeros, so only a dry run may
call one, and whatever else the real kernels allocate is left out.
"""

import functools
from typing import TYPE_CHECKING, Any

from pytest_memprofile._patching import Function, provide_module
from pytest_memprofile._simulation.refusals import refuse

if TYPE_CHECKING:
    from torch import Tensor


def install(dry_run: bool) -> None:
    kernels = (
        causal_conv1d_fn,
        causal_conv1d_update,
        chunk_gated_delta_rule_fwd,
        recurrent_gated_delta_rule,
        chunk_kda_fwd,
        recurrent_kda,
    )
    provide_module("fla_npu")
    provide_module("fla_npu.ops")
    stand_ins = {kernel.__name__: kernel if dry_run else _refused(kernel) for kernel in kernels}
    provide_module("fla_npu.ops.ascendc", **stand_ins)


def _refused(kernel: Function) -> Function:
    @functools.wraps(kernel)
    def refused(*_: object, **__: object) -> None:
        raise refuse(
            f"the virtual NPU cannot compute fla_npu's {kernel.__name__}; "
            "add --memprofile-dry-run, which needs no values"
        )

    return refused


def causal_conv1d_fn(x: "Tensor", *_: object, head_num: int = 0, **__: object) -> "Tensor":
    tokens, width = x.shape
    return x.new_zeros((head_num, tokens, width // head_num) if head_num else x.shape)


def causal_conv1d_update(x: "Tensor", *_: object, out: Any = None, **__: object) -> Any:
    return x if out is None else out


def chunk_gated_delta_rule_fwd(
    q: "Tensor", k: "Tensor", v: "Tensor", *_: object, initial_state: Any, layout: str, **__: object
) -> tuple["Tensor", "Tensor"]:
    by_token = v.transpose(1, 2) if layout == "BNSD" else v
    return v.new_zeros(by_token.shape), initial_state.new_zeros(initial_state.shape)


def chunk_kda_fwd(*args: Any, **kwargs: Any) -> tuple["Tensor", "Tensor"]:
    return chunk_gated_delta_rule_fwd(*args, **kwargs)


def recurrent_gated_delta_rule(
    query: "Tensor",
    key: "Tensor",
    value: "Tensor",
    state: "Tensor",
    *,
    # vllm-ascend fuses these steps if it finds them in the signature.
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    A_log: object = None,
    dt_bias: object = None,
    **_: object,
) -> "Tensor":
    return value.new_zeros(value.shape)


def recurrent_kda(q: "Tensor", k: "Tensor", v: "Tensor", *_: object, **__: object) -> Any:
    return v.new_zeros(v.shape), None
