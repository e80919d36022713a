"""The largest and the smallest item of each modality, from the model's own dummy inputs."""

import copy
import dataclasses
import itertools
from typing import Any

import numpy as np
from PIL import Image
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from pytest_memprofile._engines.vllm.workload.scenarios import Media
from pytest_memprofile._probe.interception import around_method
from pytest_memprofile._probe.layers import summarise

# What every processor takes, or scales up to the least that its model does.
_SMALL = {"width": 64, "height": 64, "num_frames": 2, "length": 16_000}
_SIDES = {"smallest": _SMALL, "ordinary": {**_SMALL, "width": 448, "height": 448}}
_ANSWER_AND_TEXT = 2  # tokens
_LEAST_SHRINKING, _MOST_SIZES_TRIED = 0.99, 16
_MOST_ITEMS = 256  # in one step; each costs the host a millisecond for every layer of the encoder


class MediaInputs:
    def __init__(self, config: Any, renderer: Any, left_out: dict[str, str]) -> None:
        self._config, self._processor = config, renderer.mm_processor
        self._inputs: dict[tuple[str, str], dict[str, Any]] = {}  # one item's, by modality and size
        self.sizes: tuple[Media, ...] = ()
        self._code = ""  # these two are of the last dummy item
        self._sides: dict[str, int] = {}
        if self._processor is None:
            return
        budget = MultiModalBudget(config, MULTIMODAL_REGISTRY)
        for modality, size in itertools.product(
            sorted(budget.mm_max_toks_per_item), ("largest", "smallest", "ordinary")
        ):
            try:
                self._add(modality, size, budget)
            except Exception as error:
                left_out[f"the {size} {modality}"] = summarise(error)

    def prompt(self, media: Media, name: str) -> dict[str, Any]:
        """With `media.per_prompt` items, which the engine takes for different ones."""
        one, modality = self._inputs[media.modality, media.size], media.modality
        tokens, place = one["prompt_token_ids"], one["mm_placeholders"][modality][0]
        numbers = range(media.per_prompt)
        places = [
            dataclasses.replace(place, offset=place.offset + n * len(tokens)) for n in numbers
        ]
        prompt = {
            **one,
            "prompt_token_ids": tokens * media.per_prompt,
            "mm_kwargs": {modality: [one["mm_kwargs"][modality][0]] * media.per_prompt},
            "mm_hashes": {modality: [f"{name}-{number}" for number in numbers]},
            "mm_placeholders": {modality: places},
        }
        if not self._config.model_config.is_encoder_decoder:
            return prompt
        return self._with_decoder(prompt, [0])

    def with_encoder_input(self, text: dict[str, Any], name: str) -> dict[str, Any]:
        """An encoder-decoder model takes no request without one."""
        if not self._config.model_config.is_encoder_decoder:
            return text
        prompt = self.prompt(dataclasses.replace(self.sizes[0], per_prompt=1), name)
        return self._with_decoder(prompt["decoder_prompt"], text["prompt_token_ids"])

    @staticmethod
    def _with_decoder(prompt: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
        encoder = {"type": "token", "prompt_token_ids": prompt["encoder_prompt_token_ids"]}
        decoder = {**prompt, "prompt_token_ids": tokens}
        return {"type": "enc_dec", "encoder_prompt": encoder, "decoder_prompt": decoder}

    def _add(self, modality: str, size: str, budget: Any) -> None:
        sides = {name: _SIDES[size][name] for name in _dimensions(modality) if size in _SIDES}
        one, model = self._dummy(modality, sides), self._config.model_config
        room, tries = model.max_model_len - _ANSWER_AND_TEXT, _MOST_SIZES_TRIED
        # A model's largest item may be more than this engine's context takes.
        while not model.is_encoder_decoder and (length := len(one["prompt_token_ids"])) > room:
            scale = min((room / length) ** (1 / max(len(self._sides), 1)), _LEAST_SHRINKING)
            sides = {name: max(int(side * scale), 2) for name, side in self._sides.items()}
            if sides == self._sides or not (tries := tries - 1):
                raise ValueError(f"its {length:,} tokens pass max_model_len, so it is refused")
            one = self._dummy(modality, sides)
        place, tokens = one["mm_placeholders"][modality][0], one["prompt_token_ids"]
        if any(each.modality == modality and each.tokens == len(tokens) for each in self.sizes):
            return  # they all have one size
        embeddings = place.get_num_embeds
        embeddings = embeddings() if callable(embeddings) else embeddings
        items = min(max(budget.get_encoder_budget() // embeddings, 1), _MOST_ITEMS)
        per_prompt = max(min(items, budget.mm_limits[modality], room // len(tokens)), 1)
        # One prompt more, so that the encoder runs again with its cache full.
        prompts = min(-(-items // per_prompt), self._config.scheduler_config.max_num_seqs)
        self._inputs[modality, size] = one
        prompts += size == "largest"
        text = self._processor.dummy_inputs.get_dummy_text({modality: 1})
        self.sizes += (Media(modality, size, len(tokens), per_prompt, prompts, text, self._code),)

    def _note_item(self, make: Any, args: Any, kwargs: Any) -> Any:
        data = make(*args, **kwargs)
        item = next((items[0] for items in data.values() if len(items)), None)
        self._code, self._sides = _as_code(item), _sides_of(item)
        return data

    def _dummy(self, modality: str, sides: dict[str, int]) -> dict[str, Any]:
        """vLLM's own function for this has moved, and takes the sizes from the config in each."""
        model = self._config.model_config
        multimodal, counts = model.multimodal_config, {modality: 1}
        given = multimodal.limit_per_prompt
        if sides:
            smaller = type(multimodal)(limit_per_prompt={modality: {"count": 1, **sides}})
            multimodal.limit_per_prompt = copy.copy(given)
            multimodal.limit_per_prompt.update(smaller.limit_per_prompt)
        undo = around_method(self._processor.dummy_inputs, "get_dummy_mm_data", self._note_item)
        try:
            if hasattr(self._processor, "get_dummy_mm_inputs"):
                one = self._processor.get_dummy_mm_inputs(counts)
            else:
                registry = MULTIMODAL_REGISTRY
                one = registry.get_dummy_mm_inputs(model, counts, processor=self._processor)
        finally:
            undo()
            multimodal.limit_per_prompt = given
        place = one["mm_placeholders"][modality][0]  # all that follows it is padding
        return {
            **one,
            "prompt_token_ids": one["prompt_token_ids"][: place.offset + place.length + 1],
        }


def _sides_of(item: Any) -> dict[str, int]:
    item = item[0] if isinstance(item, tuple) else item
    if isinstance(item, Image.Image):
        return {"width": item.width, "height": item.height}
    names = {1: ("length",), 4: ("num_frames", "height", "width")}.get(np.ndim(item), ())
    return dict(zip(names, np.shape(item), strict=False))


def _as_code(item: Any) -> str:
    if isinstance(item, tuple):  # with a sampling rate, or a video's metadata
        return f"({', '.join(map(_as_code, item))})"
    if isinstance(item, dict):
        return f"{{{', '.join(f'{key!r}: {_as_code(value)}' for key, value in item.items())}}}"
    if isinstance(item, list) and item == list(range(len(item))):
        return f"list(range({len(item)}))"
    if isinstance(item, np.ndarray):
        return f"np.full({item.shape}, n % 256, np.{item.dtype})"
    return f'Image.new("RGB", {item.size}, n)' if isinstance(item, Image.Image) else repr(item)


def _dimensions(modality: str) -> tuple[str, ...]:
    frame = ("width", "height")
    return {"image": frame, "video": (*frame, "num_frames"), "audio": ("length",)}.get(modality, ())
