"""Checks a model's folder, and completes one that has only `config.json`."""

import json
from pathlib import Path

from pytest_memprofile._errors import MemprofileError

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_QWEN_PROCESSORS = {
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "qwen3_vl_moe": "Qwen3VLProcessor",
}
# The largest image sets the encoder's activation, and no config.json states it.
_IMAGE_TOKENS = 16384


def complete(model: str, scratch: Path) -> tuple[str, list[str]]:
    """What vLLM should load, and notes on what was assumed. The user's folder is not written to."""
    folder = Path(model)
    if not folder.is_dir():
        if folder.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise MemprofileError(f"{model} is not a folder; give a model's folder or its hub id")
        return model, []
    config = _read_config(folder / "config.json")
    processor = _QWEN_PROCESSORS.get(str(config.get("model_type")))
    if processor is None or any((folder / name).exists() for name in _PROCESSOR_FILES):
        return model, []

    vision = config.get("vision_config")
    vision = vision if isinstance(vision, dict) else {}
    patch, merge = vision.get("patch_size", 14), vision.get("spatial_merge_size", 2)
    token_pixels = (patch * merge) ** 2
    settings = {
        "processor_class": processor,
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch,
        "merge_size": merge,
        "size": {"shortest_edge": 4 * token_pixels, "longest_edge": _IMAGE_TOKENS * token_pixels},
    }
    completed = scratch / "model"
    completed.mkdir()
    for entry in folder.resolve().iterdir():
        (completed / entry.name).symlink_to(entry)
    (completed / _PROCESSOR_FILES[0]).write_text(json.dumps(settings))
    return str(completed), [
        f"{model} has no {_PROCESSOR_FILES[0]}, so an image is taken to be at most "
        f"{_IMAGE_TOKENS} tokens, as in Qwen's published files."
    ]


def _read_config(path: Path) -> dict[str, object]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MemprofileError(f"cannot read {path}: {error}; give a model's folder") from None
    if not isinstance(config, dict):
        raise MemprofileError(f"{path} is not a model's config: it holds no JSON object")
    return config
