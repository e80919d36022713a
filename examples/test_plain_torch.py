"""The gate needs no vLLM: any module can be watched, and any factory started."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture
def one_thread():
    """torch's CPU attention takes a buffer for each thread, and machines differ in their cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def build_gpt2():
    config = transformers.GPT2Config(n_layer=6, n_embd=256, n_head=4)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.memprofile(max_layer_growth="1 MiB")
def test_encoder(memprofile, one_thread):
    config = transformers.ViTConfig(hidden_size=192, intermediate_size=768, num_attention_heads=3)
    encoder = transformers.ViTModel(config).eval()
    pixels = torch.rand(4, 3, 224, 224)
    with memprofile.watch(encoder, name="vit"), torch.inference_mode():
        assert encoder(pixels).last_hidden_state.shape == (4, 197, 192)


def test_any_engine(memprofile):
    model = memprofile.start(build_gpt2, name="draft", fraction=0.25, process="separate")
    tokens = model.generate(torch.tensor([[1, 2, 3]]), min_new_tokens=8, max_new_tokens=8)
    assert tokens.shape == (1, 11)
