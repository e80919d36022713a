import pytest

from tests.gallery.exhibit import exhibit, faulty
from tests.gallery.toys import MiB, block_of
from tests.models import DUMMY, ONE_IMAGE, small_qwen2_5_vl, small_qwen3


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    return {"text": small_qwen3(parent), "vision": small_qwen2_5_vl(parent)}


@pytest.fixture
def start(memprofile, folders):
    def start(fault=None, *, healthy="Healthy", kind="text", name="engine", **settings):
        worker = fault if fault and faulty() else healthy
        defaults = {**(DUMMY if kind == "text" else ONE_IMAGE), "gpu_memory_utilization": 0.2}
        defaults.update(worker_cls=f"tests.gallery.workers.{worker}", dtype="float32")
        return memprofile.vllm(folders[kind], name=name, **{**defaults, **settings})

    return start


def ask(engine, prompt):
    from vllm import SamplingParams

    return engine.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)


def ask_50_times(engine):
    return [ask(engine, f"Question {number}") for number in range(50)]


@exhibit("layer_growth", "engine")
def test_autograd_left_on(start):
    start("Autograd", kind="vision")


@exhibit("layer_growth", "engine")
def test_output_kept_on_a_decoder_layer(start):
    start("OutputOnDecoderLayer")


@exhibit("layer_growth", "engine")
def test_list_of_all_encoder_outputs(start):
    start("ListOfEncoderOutputs", kind="vision")


@exhibit("layer_growth", "engine")
def test_reference_cycle_in_a_decoder_layer(start):
    start("CycleInDecoderLayer")


@exhibit("profile_covers_run", "engine")
def test_buffer_first_made_by_a_request(start):
    ask(start("BufferOnFirstRequest"), "Hello")


@exhibit("profile_covers_run", "engine")
def test_dummy_input_smaller_than_allowed(start):
    engine = start("SmallDummyInput", max_model_len=1024, max_num_batched_tokens=1024)
    ask(engine, {"prompt_token_ids": [7] * 1000})


@exhibit("profile_covers_run", "engine")
def test_encoder_left_out_of_the_profile_run(start):
    from PIL import Image

    large = {"max_pixels": 672 * 672}
    sizes = {"max_model_len": 640, "max_num_batched_tokens": 640}
    engine = start(kind="vision", skip_mm_profiling=faulty(), mm_processor_kwargs=large, **sizes)
    prompt = "<|vision_start|><|image_pad|><|vision_end|>What is this?"
    ask(engine, {"prompt": prompt, "multi_modal_data": {"image": Image.new("RGB", (672, 672))}})


@exhibit("fraction", "greedy")
def test_allocating_past_the_fraction(start):
    greedy, modest = start(name="greedy"), start(name="modest")
    if faulty():
        greedy.run(lambda llm: setattr(llm, "hoard", block_of(32 * MiB)))
    ask(greedy, "Hello")
    ask(modest, "Hello")


@exhibit("neighbour", "second")
def test_sized_from_the_whole_process(start):
    start("WholeProcess", name="first", gpu_memory_utilization=0.1)
    start("WholeProcess", name="second", gpu_memory_utilization=0.3)


@exhibit("neighbour", "second")
def test_sized_from_the_whole_device(start):
    start("WholeDevice", name="first", process="separate")
    start("WholeDevice", name="second", process="separate")  # is left no KV cache at all


@exhibit("request_leak", "engine")
def test_unbounded_cache_on_the_device(start):
    ask_50_times(start("UnboundedDeviceCache", healthy="BoundedCache"))


@exhibit("request_leak", "engine")
def test_unbounded_cache_on_the_host(start):
    ask_50_times(start("UnboundedHostCache", healthy="BoundedCache"))


@exhibit("teardown", "engine")
def test_worker_outlives_its_engine(start):
    start("HelperOutlivesEngine", process="separate")


@exhibit("sleep", "engine")
def test_weights_outside_the_sleep_pool(start):
    engine = start("WeightsOutsideSleepPool", enable_sleep_mode=True)
    engine.sleep(level=1)
    engine.wake_up()
    ask(engine, "Hello")


@exhibit("load_peak", "engine")
def test_second_copy_while_loading(start):
    start("SecondCopyWhileLoading")


@exhibit("stray_device", "engine (rank 1)")
def test_every_rank_touches_device_0(start):
    # Forked from a process that has run no operator yet, the ranks need not import vLLM again.
    forked = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    engine = start(
        "EveryRankTouchesDevice0", tensor_parallel_size=2, process="separate", env=forked
    )
    ask(engine, "Hello")


@exhibit(None, None)
def test_one_off_step_and_a_late_neighbour(start, memprofile):
    engine = start("SmallOneOffStep", healthy="SmallOneOffStep")
    ask(engine, "Hello")
    memprofile.start(block_of, 256 * MiB, name="neighbour")
    ask_50_times(engine)


@exhibit("teardown", "engine")
def test_global_holds_the_model(start):
    start("GlobalHoldsModel")
