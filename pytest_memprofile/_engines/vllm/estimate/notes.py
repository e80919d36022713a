"""What a reader must know to trust an estimate."""

from collections.abc import Iterator
from typing import Any

from pytest_memprofile._devices.spec import DeviceSpec


def notes_on(spec: DeviceSpec, config: Any, on_ascend: bool, graphs: bool) -> Iterator[str]:
    preset, ranks = spec.preset, config.parallel_config.tensor_parallel_size
    ascend = preset is not None and preset.vendor == "ascend"
    if ranks > 1:
        yield "Only rank 0 was run: the others hold the same shapes."
    if ascend and not on_ascend:
        yield (
            "vllm-ascend is not installed, so vLLM's GPU worker stood in for it, with its block "
            "size, its rotary tables and a profile run that stops at the logits."
        )
        if spec.preset_name == "310p3":
            yield "vllm-ascend's 310P worker gives the KV cache only half of what is left."
        if config.model_config.quantization or config.model_config.is_moe:
            yield "Experts and quantised layers allocate as on CUDA; vllm-ascend's kernels differ."
    if getattr(config.quant_config, "layers_were_assumed", False):
        yield (
            "There is no checkpoint to say which layers are quantised, so every linear layer of "
            "the language model is taken to be."
        )
    if preset is None or preset.outside_torch_bytes is None:
        yield "Memory outside torch is not known for this device, and is left out."
    elif ranks > 1 and preset.collective_bytes is None:
        yield "Communication buffers are not known for this device, and are left out."
    if graphs and ascend:
        yield "Graph memory is left out. vllm-ascend takes it from outside the budget."
    elif graphs:
        yield (
            "Graph memory is left out. vLLM takes its estimate of it from the KV cache, unless "
            "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=0; --enforce-eager captures no graphs."
        )
