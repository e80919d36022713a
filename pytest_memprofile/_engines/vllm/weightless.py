"""Starts an engine from a model's config alone, for a dry run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_memprofile._devices.spec import is_dry_run
from pytest_memprofile._patching import replacing, wrapping
from pytest_memprofile._simulation.models.folder import completed, read_config
from pytest_memprofile._simulation.models.hubs import local_folder, revision_asked_for
from pytest_memprofile._simulation.models.placeholders import placeholders_of
from pytest_memprofile._simulation.models.tokenizer import has_tokenizer
from pytest_memprofile._simulation.refusals import add_note, refuse

NOT_LOADED = "_memprofile_not_loaded"  # marks a model whose `load_weights` did not run

# vLLM imports itself again in a child to inspect a model, lest that initialise a GPU.
inspect_models_here = replacing(
    "vllm.model_executor.models.registry", "_run_in_subprocess", lambda inspect: inspect()
)


@wrapping("vllm.transformers_utils.utils", "maybe_model_redirect")
def read_models_folder(redirect: Callable[[str], str], model: str) -> str:
    return local_folder(model) or redirect(model)


@wrapping("vllm.config.model", "ModelConfig.__post_init__")
def pass_revision_on(resolve: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    asked = revision_asked_for.set(config.revision)
    try:
        resolve(config, *args, **kwargs)
    finally:
        revision_asked_for.reset(asked)


@wrapping(
    "vllm.transformers_utils.model_arch_config_convertor",
    "get_safetensors_params_metadata",
    optional=True,
)
def note_guessed_dtype(read_headers: Callable[..., Any], model: str, **options: Any) -> Any:
    """vLLM only asks here if the config has no dtype."""
    if not (headers := read_headers(model, **options)):
        add_note(
            f"the config of {Path(model).name} names no dtype, and no safetensors header could be "
            "read, so vLLM chose one as it would for a float32 checkpoint"
        )
    return headers


@wrapping("vllm.model_executor.model_loader.default_loader", "DefaultModelLoader.download_model")
def download_no_weights(download: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """vLLM's tests call this before they start a server, and it raises if it finds none."""
    if not is_dry_run():
        download(*args, **kwargs)


def load_no_weights(vllm_config: Any) -> None:
    draft = getattr(vllm_config.speculative_config, "draft_load_config", None)
    for load_config in filter(None, (vllm_config.load_config, draft)):
        load_config.load_format, load_config.model_loader_extra_config = "dummy", {}
    _supply_missing_tokenizer(vllm_config.model_config)


def _supply_missing_tokenizer(model_config: Any) -> None:
    folder = Path(model_config.tokenizer)
    if model_config.skip_tokenizer_init or not folder.is_dir() or has_tokenizer(folder):
        return
    if model_config.is_multimodal_model and not placeholders_of(read_config(folder)).by_role:
        raise refuse(
            f"the processor of a {model_config.hf_config.model_type} model needs its tokenizer, "
            f"and {folder} has none; add its tokenizer and processor files, or give its hub id"
        )
    model_config.tokenizer = str(completed(folder))


@wrapping("vllm.lora.worker_manager", "WorkerLoRAManager._load_adapter")
def adapters_without_weights(load: Callable[..., Any], manager: Any, request: Any) -> Any:
    """The device has a slot for each adapter already, so an empty one costs it the same."""
    from vllm.lora.utils import get_adapter_absolute_path

    folder = Path(get_adapter_absolute_path(request.lora_path))
    lacks_weights = any(folder.glob("adapter_config.*")) and not any(folder.glob("adapter_model.*"))
    if not (lacks_weights and is_dry_run()):
        return load(manager, request)
    rank = manager.lora_config.max_lora_rank
    modules = manager.embedding_modules
    return manager._adapter_manager.create_dummy_lora(request.lora_int_id, rank, modules)


@wrapping("vllm.v1.worker.gpu.spec_decode.eagle.utils", "maybe_share_target_embed", optional=True)
def draft_with_own_embedding(
    share: Callable[..., None], draft: Any, draft_inner: Any, target_inner: Any
) -> None:
    """vLLM learns from a draft's checkpoint that it has one. With no checkpoint, it is taken to
    have one on a pipeline stage that has none to lend it, since it could not start otherwise."""
    lent = getattr(target_inner, "embed_tokens", None)
    if type(lent).__name__ == "PPMissingLayer" and getattr(draft, NOT_LOADED, False):
        draft.has_own_embed_tokens = True
    share(draft, draft_inner, target_inner)


def assume_quantised_layers(vllm_config: Any) -> None:
    """vLLM learns from the checkpoint's headers which layers GPTQ packed, and without them packs
    none. Take what GPTQ's tools do by default: every linear layer of the language model."""
    scheme = vllm_config.quant_config
    if hasattr(scheme, "modules_in_block_to_quantize") and not scheme.modules_in_block_to_quantize:
        multimodal = vllm_config.model_config.is_multimodal_model
        scheme.modules_in_block_to_quantize = ["language_model" if multimodal else "."]
        scheme.memprofile_assumption = (
            "There is no checkpoint to say which layers are quantised, so every linear layer of "
            "the language model is taken to be."
        )


def assumed_of(vllm_config: Any) -> tuple[str, ...]:
    """What a dry run took for granted, for lack of the checkpoint or of a connector's peers."""
    parts = vllm_config.quant_config, vllm_config.kv_transfer_config
    return tuple(filter(None, (getattr(part, "memprofile_assumption", None) for part in parts)))


def _on_shapes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The largest image and video that a model takes would cost the host gigabytes."""
    from pytest_memprofile._simulation.generic.dry_run import shapes_only

    with shapes_only():
        return function(*args, **kwargs)


MULTIMODAL_ON_SHAPES = (
    wrapping("vllm.multimodal.processing.processor", "BaseMultiModalProcessor.apply")(_on_shapes),
    wrapping("vllm.multimodal.inputs", "BaseMultiModalField.reduce_data")(_on_shapes),
)
