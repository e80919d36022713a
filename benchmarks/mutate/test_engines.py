"""Five kinds of engine, with few layers and otherwise default arguments. Each only says hello."""

from tests import full_size

SMALL = "Qwen/Qwen3-0.6B"
FEW_LAYERS = {"num_hidden_layers": 3}  # the fewest that make a stack


def observe(model, hf_overrides=FEW_LAYERS, **arguments):
    """As a test that knows nothing of the gate. The engine's core has a process of its own."""
    from vllm import LLM

    LLM(full_size.folder_of(model), hf_overrides=hf_overrides, **arguments).generate("Hello")


def start(memprofile, model, **arguments):
    folder = full_size.folder_of(model)
    return memprofile.vllm(folder, process="separate", hf_overrides=FEW_LAYERS, **arguments)


def test_dense():
    observe(SMALL)


def test_moe(memprofile):
    start(memprofile, "Qwen/Qwen3-30B-A3B").generate("Hello")


def test_lora():
    """Its worker has a process too, which leaves the scheduler with no device."""
    observe(SMALL, enable_lora=True, distributed_executor_backend="mp")


def test_vision():
    few = {"text_config": FEW_LAYERS, "vision_config": {"depth": 3}}
    observe("Qwen/Qwen2.5-VL-7B-Instruct", few)


def test_sleep(memprofile):
    arguments = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}}
    start(memprofile, SMALL, **arguments).generate("Hello")
