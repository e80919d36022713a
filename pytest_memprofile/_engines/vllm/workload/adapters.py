"""LoRA adapters of the highest rank: made up in every slot, and small ones in files."""

import json
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

_MODULES_IN_A_FILE = 8
_FIRST_ID = 2**30  # above any that a test is likely to have used


def _made_up(number: int) -> LoRARequest:
    return LoRARequest(f"memprofile-{number}", _FIRST_ID + number, "/has/no/files")


def fill_slots(worker: Any) -> None:
    manager, config = worker.model_runner.lora_manager, worker.vllm_config.lora_config
    manager.remove_all_adapters()
    for number in range(config.max_loras):
        manager.add_dummy_lora(_made_up(number), config.max_lora_rank)


class Adapters:
    def __init__(self, core: Any) -> None:
        self._core = core

    def request(self, number: int, on_disk: bool) -> LoRARequest:
        if not on_disk:
            return _made_up(number)
        return LoRARequest(f"memprofile-file-{number}", _FIRST_ID - 1 - number, self._folder.name)

    def close(self) -> None:
        if folder := vars(self).get("_folder"):
            folder.cleanup()

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        folder, tensors = tempfile.TemporaryDirectory(prefix="memprofile-"), {}
        config = self._core.vllm_config.lora_config
        modules, rank = self._core.collective_rpc(_plain_modules)[0], config.max_lora_rank
        for name, inputs, outputs in modules:
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                weight = torch.zeros(shape, dtype=config.lora_dtype, device="cpu")
                tensors[f"base_model.model.{name}.lora_{half}.weight"] = weight
        save_file(tensors, Path(folder.name, "adapter_model.safetensors"))
        targets = sorted({name.rpartition(".")[2] for name, _, _ in modules})
        settings = {"r": rank, "lora_alpha": rank, "target_modules": targets}
        Path(folder.name, "adapter_config.json").write_text(json.dumps(settings))
        return folder


def _plain_modules(worker: Any) -> list[tuple[str, int, int]]:
    """Row-parallel layers, which a checkpoint names as the model does. Others are packed."""
    layers = (
        (name, getattr(module, "base_layer", None))
        for name, module in worker.get_model().named_modules()
    )
    plain = [
        (name, layer.input_size, layer.output_size)
        for name, layer in layers
        if layer is not None and hasattr(layer, "input_is_parallel")
    ]
    return plain[:_MODULES_IN_A_FILE]
