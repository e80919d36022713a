"""Completes a model's folder that has little more than `config.json`."""

import fnmatch
import glob
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_memprofile._compiler import cached, fingerprint
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.models import tokenizer

_SUFFIXES = "safetensors bin pt pth ckpt gguf h5 msgpack onnx onnx_data ot npz"
WEIGHTS = [f"*.{suffix}" for suffix in _SUFFIXES.split()]
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_QWEN_PROCESSORS = {
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "Qwen3VLProcessor"),
}
# The largest image sets the encoder's activation, and no config.json states it.
_IMAGE_TOKENS = 16384


def is_weights(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in WEIGHTS)


def completed(folder: Path) -> Path:
    """The folder itself, or a cached one with its files and stand-ins for the rest.

    The user's folder is not written to. The new one ends in the same two names, since an engine
    may go by them, and is the same from run to run, since its path keys the compile cache.
    """
    folder = folder.resolve()
    config = read_config(folder)
    kept = _without_missing_code(config, folder)
    if tokenizer.has_tokenizer(folder) and not _lacks_processor(config, folder) and kept == config:
        return folder
    files = sorted(Path(name) for name in glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    small = [folder / f for f in files if (folder / f).is_file() and not is_weights(f.name)]
    sources = [Path(__file__), Path(tokenizer.__file__), *small]
    libraries = tokenizer.takes_gaps(), tokenizer.tokenizer_class(config)
    version = fingerprint(sources, folder, files, *libraries)
    inside = Path(*folder.parts[1:][-2:])

    def build(parent: Path) -> None:
        (new := parent / inside).mkdir(parents=True)
        for file in files:
            if (folder / file).is_dir():
                (new / file).mkdir()
            elif is_weights(file.name):
                (new / file).symlink_to(folder / file)
            else:  # vLLM refuses a module's config that links out of the model's folder
                shutil.copyfile(folder / file, new / file)
        (new / "config.json").write_text(json.dumps(kept))
        if not tokenizer.has_tokenizer(folder):
            tokenizer.write_tokenizer(config, new)
        if _lacks_processor(config, folder):
            (new / _PROCESSOR_FILES[0]).write_text(json.dumps(_qwen_processor(config)))

    return cached(f"model-{version}", build) / inside


def assumptions(folder: Path) -> list[str]:
    """What `completed` makes up that a figure depends on."""
    if not _lacks_processor(read_config(folder), folder):
        return []
    return [
        f"{folder} has no {_PROCESSOR_FILES[0]}, so an image is taken to be at most "
        f"{_IMAGE_TOKENS} tokens, as in Qwen's published files."
    ]


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MemprofileError(f"cannot read {path}: {error}; give a model's folder") from None
    if not isinstance(config, dict):
        raise MemprofileError(f"{path} is not a model's config: it holds no JSON object")
    return config


def _without_missing_code(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A config may name classes in files that were not copied with it. The libraries' own do."""
    if any(folder.glob("*.py")):
        return config
    return {key: value for key, value in config.items() if key != "auto_map"}


def _lacks_processor(config: Mapping[str, Any], folder: Path) -> bool:
    known = str(config.get("model_type")) in _QWEN_PROCESSORS
    return known and not any((folder / name).exists() for name in _PROCESSOR_FILES)


def _qwen_processor(config: Mapping[str, Any]) -> dict[str, object]:
    vision = config.get("vision_config")
    vision = vision if isinstance(vision, dict) else {}
    patch, merge = vision.get("patch_size", 14), vision.get("spatial_merge_size", 2)
    token_pixels = (patch * merge) ** 2
    return {
        "processor_class": _QWEN_PROCESSORS[config["model_type"]],
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch,
        "merge_size": merge,
        "size": {"shortest_edge": 4 * token_pixels, "longest_edge": _IMAGE_TOKENS * token_pixels},
    }
