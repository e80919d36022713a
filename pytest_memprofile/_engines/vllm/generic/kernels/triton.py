"""The V2 runner's Triton kernels, which run in Triton's interpreter."""

import contextlib
from typing import Any

import torch

from pytest_memprofile._engines.vllm.generic.kernels.fused import Kernel
from pytest_memprofile._engines.vllm.generic.kernels.sampling import mask_in_place
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._patching import replacing, wrapping
from pytest_memprofile._simulation.generic.dry_run import is_shapes_only
from pytest_memprofile._simulation.generic.dry_run.mode import ShapesOnly, is_large


def adapt(runner: Any) -> None:
    for patch in _top_k_top_p:
        patch.apply()
    _interpret.apply()
    sample = runner._dummy_sampler_run

    def sample_on_shapes(*args: Any) -> Any:
        """Interpreting it would take minutes, and the profile run throws the result away."""
        with contextlib.nullcontext() if is_shapes_only() else ShapesOnly():
            return sample(*args)

    runner._dummy_sampler_run = sample_on_shapes


_top_k_top_p = [  # beyond the interpreter
    replacing(f"vllm.v1.sample.ops.{module}", "apply_top_k_top_p_triton", mask_in_place, releases)
    for module, releases in (("topk_topp_sampler", "<0.36"), ("topk_topp_triton", ">=0.36"))
]


@wrapping("triton.runtime.interpreter", "InterpretedFunction.run")
def _interpret(interpret: Kernel, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A kernel allocates nothing, so one that works on activations can be left out. Those that
    # track the runner's requests read only integers.
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    if is_shapes_only() and any(t.is_floating_point() and is_large(t) for t in tensors):
        return None
    with native.scope(on_host=True):
        return interpret(kernel, *args, **kwargs)
