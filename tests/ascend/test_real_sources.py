"""What the probe and the stand-in assume, held against vllm-ascend's and torch-npu's own files."""

import ast
import importlib.metadata
import inspect
import re
import sys
from pathlib import Path

import pytest

from pytest_memprofile._probe import vllm_internals as internals
from pytest_memprofile._virtual.ascend import chips
from pytest_memprofile._virtual.ascend.package import OPERATORS

pytestmark = pytest.mark.ascend

TORCH_NPU = Path(sys.prefix, "reference", "torch_npu")  # put there by build-env
WORKER = ("vllm_ascend/worker/worker.py", "NPUWorker")
WORKER_310 = ("vllm_ascend/_310p/worker_310p.py", "NPUWorker310")
RUNNER = ("vllm_ascend/worker/model_runner_v1.py", "NPUModelRunner")


def methods(path, name):
    source = importlib.metadata.distribution("vllm-ascend").locate_file(path).read_text()
    (found,) = (node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    return {node.name: node for node in found.body if isinstance(node, ast.FunctionDef)}


def attributes(*functions, context=ast.Store):
    return {
        node.attr
        for function in functions
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, context)
    }


@pytest.mark.parametrize("worker", [WORKER, WORKER_310], ids=lambda worker: worker[1])
def test_a_worker_has_what_the_probe_wraps_and_reads(worker):
    own = methods(*WORKER) | methods(*worker)
    assert {*internals.REQUIRED_METHODS, "sleep", "wake_up", "sample_tokens"} <= own.keys()
    assert "model_runner" in attributes(own["init_device"])
    kept = attributes(own["_init_device"], own["determine_available_memory"])
    shown = {name for name, source in internals.ENGINE_FIGURES.items() if source in kept}
    assert shown == {"requested", "activation", "outside torch", "KV cache"}
    assert [a.arg for a in own["initialize_from_config"].args.args] == ["self", "kv_cache_config"]
    assert [a.arg for a in own["execute_model"].args.args] == ["self", "scheduler_output"]
    assert [a.arg for a in own["sleep"].args.args] == ["self", "level"]


def test_the_runner_has_what_the_probe_wraps_and_reads():
    runner = methods(*RUNNER)
    assert "model_memory_usage" in attributes(runner["load_model"])
    assert "capture_model" in runner


@pytest.mark.parametrize("worker", [WORKER, WORKER_310], ids=lambda worker: worker[1])
def test_the_probe_knows_how_a_worker_sizes_its_cache(worker):
    sizing = methods(*worker)["determine_available_memory"]
    instance = type(worker[1], (), {})()
    halves = any(isinstance(node, ast.FloorDiv) for node in ast.walk(sizing))
    assert internals.kv_cache_share(instance) == (0.5 if halves else 1)
    takes_a_stated_size = "kv_cache_memory_bytes" in attributes(sizing, context=ast.Load)
    assert takes_a_stated_size is not halves  # the probe infers the one from the other


@pytest.fixture(scope="module")
def schemas():
    libraries = (TORCH_NPU / "lib" / name for name in ("libtorch_npu.so", "libop_plugin_atb.so"))
    pattern = re.compile(rb"\0(\w+)\((\w[ -~]*?)\) -> ")
    return {
        (name.decode(), parameters.decode())
        for library in libraries
        for name, parameters in pattern.findall(library.read_bytes())
    }


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_takes_torch_npus_parameters(name, schemas):
    parameters = inspect.signature(OPERATORS[name]).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    by_keyword = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    overloads = [re.findall(r"(\w+) ?(?:=[^,]*)?(?:,|$)", text) for n, text in schemas if n == name]
    assert any(
        real[: len(positional)] == positional and by_keyword <= set(real) for real in overloads
    ), overloads


@pytest.mark.parametrize(
    ("node", "saved"),
    [
        ("NpuRmsNorm", {"self", "gamma", "result1"}),
        ("NpuSwiglu", {"self"}),
        ("NpuFastGelu", {"self"}),
        ("NpuRotaryMul", {"self", "r1", "r2"}),
        *((node, set()) for node in ("NpuAddRmsNorm", "NpuGemmaRmsNorm", "NpuMrope")),
        *((node, set()) for node in ("NpuFormatCast", "NpuFusedInferAttentionScore")),
    ],
)
def test_autograd_saves_what_the_stand_ins_save(node, saved):
    header = (TORCH_NPU / "include/torch_npu/csrc/aten/Functions.h").read_text()
    body = header.partition(f"TORCH_API {node}Backward0 ")[2].partition("\n};")[0]
    assert set(re.findall(r"SavedVariable (\w+)_;", body)) == saved


def test_chips_are_numbered_as_in_torch_npu():
    header = (TORCH_NPU / "include/torch_npu/csrc/core/npu/NpuVariables.h").read_text()
    enumeration = re.sub(r"\s", "", header)
    for first_version, (first, *rest) in chips._FAMILIES.values():
        names = [f"{first}={first_version}", *(chip.replace("-", "_") for chip in rest)]
        assert "".join(f"Ascend{name}," for name in names) in enumeration
