"""A dense, a mixture-of-experts and an MLA engine, at full width and cut to a few layers."""

import pytest

MODELS = {
    "dense": "Qwen/Qwen3-8B",
    "moe": "Qwen/Qwen3-30B-A3B",
    "mla": "deepseek-ai/DeepSeek-V2-Lite",
}


def serve(llm):
    from vllm import SamplingParams

    two_tokens = SamplingParams(max_tokens=2, ignore_eos=True)
    [answer] = llm.generate({"prompt_token_ids": [10] * 1000}, two_tokens, use_tqdm=False)
    return len(answer.outputs[0].token_ids)


@pytest.mark.parametrize("kind", MODELS)
def test_engine(memprofile, kind):
    engine = memprofile.vllm(
        MODELS[kind],
        process="separate",
        enforce_eager=True,
        max_model_len=4096,
        hf_overrides={"num_hidden_layers": 4},
    )
    assert engine.run(serve) == 2
