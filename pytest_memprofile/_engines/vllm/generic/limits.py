"""What a dry run on the generic device refuses by name, since a guess would look like a figure."""

from collections.abc import Iterator
from typing import Any

from pytest_memprofile._errors import MemprofileError

ON_A_PRESET = "use a dry run on a preset, such as virtual:h100, or a real device"

_PARALLELISMS = {
    "pipeline_parallel_size": "pipeline parallel",
    "data_parallel_size": "data parallel",
    "prefill_context_parallel_size": "prefill context parallel",
    "decode_context_parallel_size": "decode context parallel",
}
_FEATURES = {
    "speculative_config": "speculative decoding",
    "lora_config": "LoRA adapters",
    "kv_transfer_config": "a KV connector",
}


def refuse_unmodelled(vllm_config: Any) -> None:
    if names := [*_of_model(vllm_config.model_config), *_of_engine(vllm_config)]:
        raise MemprofileError(
            f"the generic device cannot model {' or '.join(names)}; {ON_A_PRESET}"
        )


def _of_model(model: Any) -> Iterator[str]:
    if model.use_mla:
        yield "multi-head latent attention (MLA)"
    if model.is_hybrid or model.is_attention_free:
        yield "Mamba or linear-attention layers"
    if model.is_encoder_decoder:
        yield "an encoder-decoder model"


def _of_engine(config: Any) -> Iterator[str]:
    parallel, offload = config.parallel_config, config.offload_config
    yield from (name for key, name in _PARALLELISMS.items() if getattr(parallel, key) > 1)
    yield from (name for key, name in _FEATURES.items() if getattr(config, key) is not None)
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "weights offloaded to the host"
    if parallel.enable_eplb:
        yield "expert load balancing"
    if parallel.enable_expert_parallel and config.model_config.is_moe:
        experts, ranks = config.model_config.get_num_experts(), parallel.tensor_parallel_size
        if experts % ranks:
            yield f"{experts} experts spread unevenly over {ranks} ranks"
