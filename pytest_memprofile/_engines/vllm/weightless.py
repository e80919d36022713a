"""Starts an engine from a model's config alone, for a dry run."""

from typing import Any

from pytest_memprofile._engines.vllm.tokenizer import supply_missing_tokenizer


def load_no_weights(vllm_config: Any) -> None:
    vllm_config.load_config.load_format = "dummy"
    vllm_config.load_config.model_loader_extra_config = {}
    supply_missing_tokenizer(vllm_config.model_config)
