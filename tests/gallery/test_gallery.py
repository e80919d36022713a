import functools

import pytest

from tests.gallery import scoring
from tests.gallery.exhibit import EXHIBITS

pytestmark = pytest.mark.long


def needs(room):
    return pytest.mark.skipif(scoring.vendor_room() != room, reason=f"torch is not for {room} here")


ROOMS = {
    "torch": (),
    "cuda": (needs("cuda"),),
    "npu": (needs("npu"), pytest.mark.ascend),
    "gpu": (pytest.mark.gpu,),
    "vllm": (pytest.mark.vllm, pytest.mark.slow),
}
VENDORS = [pytest.param(room, marks=ROOMS[room]) for room in ("cuda", "npu", "gpu")]
ALL = [
    pytest.param(room, name, marks=marks, id=f"{room}-{name[5:]}")
    for room, marks in ROOMS.items()
    for name in scoring.names_in(room)
]
FAULTS = [param for param in ALL if EXHIBITS[param.values[1]][0]]


@pytest.fixture(scope="module")
def showing(module_project):
    return functools.cache(lambda room: scoring.show(module_project, room))


@pytest.mark.parametrize(("room", "name"), FAULTS)
def test_the_fault_is_caught_and_its_instance_alone_is_blamed(showing, room, name):
    shown = showing(room)
    assert shown.caught(name), shown.alarms(shown.faulty, name)


@pytest.mark.parametrize(("room", "name"), ALL)
def test_the_healthy_twin_passes(showing, room, name):
    shown = showing(room)
    assert not shown.false_alarm(name), shown.alarms(shown.healthy, name)


@pytest.mark.parametrize("room", VENDORS)
def test_the_first_test_on_a_device_has_the_figures_that_it_has_later(
    showing, module_project, room
):
    def figures(run):
        instance = run.instance(name)
        return [
            instance[f"{figure}_bytes"] for figure in ("peak", "outside_torch", "fragmentation")
        ]

    name, later = "test_on_a_device_that_earlier_tests_have_used", showing(room).healthy
    first = scoring.gate(module_project, room, "-k", name)
    assert first.status == 0
    assert figures(first) == pytest.approx(figures(later), abs=2**21)  # a segment of small blocks


EXPLANATIONS = {
    "torch": {
        "watched_with_autograd_on": ["autograd is recording", "norm.weight", "float32 in mlp"],
        "64_kib_a_layer_beside_100_mib_of_weights": ["keeps 64 KiB", "[65536] uint8", ".kept"],
        "reference_cycle_freed_in_a_sawtooth": ["reference cycle"],
        "larger_temporary": ["during requests", "8 MiB", "toys.py"],
        "factory_past_its_fraction": ["budget", "weights", "activation", "KV cache", "excess"],
        "unbounded_lru_cache_on_the_device": ["64 KiB more device", "toys.py", "leaky.remember"],
        "unbounded_lru_cache_on_the_host_beside_a_neighbour": ["host memory", "leaky.remember"],
        "registry_holds_the_model": ["exhibits_torch.REGISTRY", "toys.py"],
        "cast_of_all_weights_at_once": ["loading", "exhibits_torch.py"],
    },
    "vllm": {
        "autograd_left_on": ["visual.blocks", "autograd", "norm1.weight", "inference_mode"],
        "output_kept_on_a_decoder_layer": ["model.layers", "last_output", "in the profile run"],
        "list_of_all_encoder_outputs": ["visual.all_outputs"],
        "reference_cycle_in_a_decoder_layer": ["reference cycle", "toys.py"],
        "buffer_first_made_by_a_request": ["64 MiB", "worker.cache"],
        "allocating_past_the_fraction": ["budget", "weights", "activation", "KV cache", "excess"],
        "sized_from_the_whole_device": ["of its neighbours' memory"],
        "unbounded_cache_on_the_device": ["64 KiB more device", "worker.cache"],
        "unbounded_cache_on_the_host": ["host memory", "workers.py", "worker.cache"],
        "global_holds_the_model": ["MODELS_BY_NAME"],
        "worker_outlives_its_engine": ["pid"],
        "weights_outside_the_sleep_pool": ["too little", "model.layers"],
        "second_copy_while_loading": ["loading"],
        "every_rank_touches_device_0": ["4 KiB of device 0", "while loading", "worker.flags"],
    },
}
EXPLANATIONS["cuda"] = EXPLANATIONS["npu"] = EXPLANATIONS["torch"]
EXPLANATIONS["gpu"] = EXPLANATIONS["torch"] | {"larger_temporary": ["128 MiB", "toys.py"]}


@pytest.mark.parametrize(
    ("room", "name", "phrases"),
    [
        pytest.param(room, f"test_{name}", phrases, marks=ROOMS[room], id=f"{room}-{name}")
        for room, table in EXPLANATIONS.items()
        for name, phrases in table.items()
    ],
)
def test_the_failure_says_what_and_why(showing, room, name, phrases):
    verdicts = showing(room).faulty.test(name)["verdicts"]
    (text,) = (
        v["message"] for v in verdicts if (v["check"], v["status"]) == (EXHIBITS[name][0], "fail")
    )
    assert [phrase for phrase in phrases if phrase not in text] == [], text


@pytest.mark.vllm
@pytest.mark.slow
def test_tensor_parallel_reports_each_rank_on_its_own_device(showing):
    ranks = showing("vllm").healthy.test("test_every_rank_touches_device_0")["instances"]
    assert [(rank["rank"], rank["device_info"]["index"]) for rank in ranks] == [(0, 0), (1, 1)]
    assert ranks[0]["pid"] != ranks[1]["pid"]
    assert all(rank["kv_cache_bytes"] > 0 and rank["requests"] for rank in ranks)
