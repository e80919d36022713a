"""An engine and a trainer take turns on one card, with no NPU: see docs/rl-loops.md."""

import pytest

from tests import full_size

pytest.importorskip("vllm_ascend")

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import SamplingParams

FRACTION = 0.8
BATCH = (4, 1024)


class Trainer:
    def __init__(self, folder):
        with torch.device("npu"):
            self.policy = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
            )
        self.optimiser = torch.optim.AdamW(self.policy.parameters())

    def step(self):
        tokens = torch.zeros(BATCH, dtype=torch.long, device="npu")
        self.policy(tokens, labels=tokens, use_cache=False).loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        torch.npu.empty_cache()

    def send_weights(self, model):
        model.load_weights(self.policy.state_dict().items())


def test_the_engine_wakes_beside_the_trainer(memprofile):
    folder = full_size.folder_of("Qwen/Qwen3-0.6B")
    engine = memprofile.vllm(
        folder,
        name="rollout",
        gpu_memory_utilization=FRACTION,
        max_model_len=1024,
        enforce_eager=True,
        enable_sleep_mode=True,
        additional_config={"weight_nz_mode": 0},
    )
    trainer = Trainer(folder)

    for _ in range(2):  # the optimiser's state appears in the first round
        engine.sleep(level=2)
        trainer.step()
        engine.wake_up(tags=["weights"])
        engine.apply_model(trainer.send_weights)
        engine.wake_up(tags=["kv_cache"])
        (rollout,) = engine.generate("Hello", SamplingParams(max_tokens=4, ignore_eos=True))
        assert len(rollout.outputs[0].token_ids) == 4
