"""A user's tests of transformers' models, which run alike on a GPU and on the virtual one."""

import pytest
import torch
import transformers

torch.backends.cudnn.enabled = False  # the stand-in driver has none


def build(kind, config):
    with torch.device("cuda"):
        return kind.from_config(config, dtype=torch.bfloat16)


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **sizes)
    return build(transformers.AutoModelForCausalLM, config)


def gpt2():
    return build(transformers.AutoModelForCausalLM, transformers.GPT2Config())


def vit():
    return build(transformers.AutoModel, transformers.ViTConfig())


def tokens(*shape):
    return torch.ones(shape, dtype=torch.long, device="cuda")


def images(count):
    return torch.ones(count, 3, 224, 224, dtype=torch.bfloat16, device="cuda")


@torch.inference_mode()
def prefill(model):
    model.eval()(tokens(4, 1024), use_cache=True)


@torch.inference_mode()
def encode(model):
    model.eval()(images(64))


def train(model):
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(tokens(2, 512), use_cache=False).logits.float().mean().backward()
        optimiser.step()
        optimiser.zero_grad()


@torch.inference_mode()
def encode_in_a_graph(model):
    batch, graph = images(32), torch.cuda.CUDAGraph()
    model.eval()(batch)
    with torch.cuda.graph(graph):
        model(batch)
    graph.replay()
    torch._C._cuda_clearCublasWorkspaces()  # that of the capturing stream would outlive the test


@pytest.mark.parametrize(
    ("model", "work"),
    [(llama, prefill), (gpt2, prefill), (vit, encode), (llama, train), (vit, encode_in_a_graph)],
)
def test_workload(memprofile, model, work):
    memprofile.start(model, name="model", process="same").run(work)
