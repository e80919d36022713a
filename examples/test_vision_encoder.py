"""A 32-block Qwen2.5-VL must keep nothing from block to block in vLLM's profile run."""

import pytest

from tests.models import ONE_IMAGE, small_qwen2_5_vl

pytest.importorskip("vllm")


def test_profile_run_keeps_nothing_per_block(memprofile, tmp_path, with_bugs, monkeypatch):
    if with_bugs:
        from examples.bugs import profile_with_autograd

        profile_with_autograd(monkeypatch)

    model = small_qwen2_5_vl(tmp_path)
    engine = memprofile.vllm(model, gpu_memory_utilization=0.4, dtype="float32", **ONE_IMAGE)

    layers = {stack.path: stack.layers for stack in engine.profile.stacks}
    assert layers["visual.blocks"] == 32
