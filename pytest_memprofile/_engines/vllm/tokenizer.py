"""A stand-in tokenizer, so that a folder with only a model's config is enough."""

import atexit
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from pytest_memprofile._errors import MemprofileError

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "tekken.json", "*.model")
_QWEN_VISION = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# A multimodal processor looks its placeholders up by name, and a config gives only their ids.
_PLACEHOLDERS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _QWEN_VISION)


def supply_missing_tokenizer(model_config: Any) -> None:
    folder = Path(model_config.tokenizer)
    if model_config.skip_tokenizer_init or not folder.is_dir():
        return
    if any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        return
    config = model_config.hf_config
    if model_config.is_multimodal_model and config.model_type not in _PLACEHOLDERS:
        raise MemprofileError(
            f"the processor of a {config.model_type} model needs its tokenizer, and {folder} has "
            "none; add the model's tokenizer and processor files, or give its hub id"
        )
    names = _PLACEHOLDERS.get(config.model_type, {})
    model_config.tokenizer = _save({getattr(config, key): name for key, name in names.items()})
    config.save_pretrained(model_config.tokenizer)  # vLLM looks for it there, and retries


def _save(placeholders: dict[int, str]) -> str:
    """One token for each byte, and each placeholder at its id."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = dict(enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))) | placeholders
    vocabulary = {tokens.get(index, f"<{index}>"): index for index in range(max(tokens) + 1)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(placeholders.values()))

    folder = Path(tempfile.mkdtemp(prefix="memprofile-tokenizer-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)
