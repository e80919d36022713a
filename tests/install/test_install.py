"""The gate in clean environments, outside the checkout. The git URL installs what is committed."""

import json
import os
import subprocess

import pytest

from tests.full_size import CONFIGS
from tests.project import ROOT

pytestmark = pytest.mark.install

UV = os.environ.get("UV", "uv")
OLDEST = ["pytest==8.0.*", "torch==2.10.*", "transformers"]
NEWEST = ["pytest>=9", "torch", "transformers"]
VLLM = ["vllm==0.27.1", "transformers==5.14.1"]
TORCH_SUITE = """
import os, torch, transformers

class Block(torch.nn.Linear):
    def forward(self, x):
        if os.environ.get("LEAK"):
            self.kept = torch.empty(2**20)
        return super().forward(x).detach()

def build():
    return torch.nn.Sequential(*(Block(8, 8) for _ in range(6)))

def test_it(memprofile):
    memprofile.start(build, fraction=0.1, process="separate")(torch.ones(8))

def test_encoder(memprofile):
    encoder = transformers.ViTModel(transformers.ViTConfig(hidden_size=48, intermediate_size=96))
    with memprofile.watch(encoder), torch.set_grad_enabled("LEAK" in os.environ):
        encoder(torch.rand(1, 3, 224, 224))
"""
VLLM_SUITE = """
import os

def test_it(memprofile, monkeypatch):
    if os.environ.get("LEAK"):
        from vllm.model_executor.models.llama import LlamaDecoderLayer as Layer

        def forward(self, *args, plain=Layer.forward, **kwargs):
            self.kept = plain(self, *args, **kwargs)
            return self.kept

        monkeypatch.setattr(Layer, "forward", forward)
    llm = memprofile.vllm(
        "HuggingFaceTB/SmolLM2-135M", gpu_memory_utilization=0.4, dtype="float32",
        max_model_len=256, max_num_batched_tokens=256, max_num_seqs=4,
    )
    from vllm import SamplingParams

    prompt = "The capital of Italy is Rome. The capital of France is"
    (answer,) = llm.generate(prompt, SamplingParams(temperature=0))
    assert "Paris" in answer.outputs[0].text
"""
ASCEND_SUITE = """
import os

def test_it(memprofile, monkeypatch):
    if os.environ.get("LEAK"):
        from vllm.model_executor.layers.attention import Attention

        def forward(self, *args, plain=Attention.forward, **kwargs):
            self.kept = plain(self, *args, **kwargs)
            return self.kept

        monkeypatch.setattr(Attention, "forward", forward)
    llm = memprofile.vllm("Qwen/Qwen3-0.6B", enforce_eager=True)
    assert llm.generate("The capital of France is")[0].outputs
    assert "vllm_ascend" in llm.profile.context
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return {"wheel": str(wheel), "git": f"pytest-memprofile @ git+{ROOT.as_uri()}"}


@pytest.mark.parametrize(
    ("source", "python", "packages", "suite"),
    [
        pytest.param("wheel", "3.10", OLDEST, TORCH_SUITE, id="oldest"),
        pytest.param("git", "3.13", NEWEST, TORCH_SUITE, id="newest"),
        pytest.param("wheel", "3.13", ["pytest>=9", *VLLM], VLLM_SUITE, id="vllm-wheel"),
        pytest.param("git", "3.10", ["pytest<9", *VLLM], VLLM_SUITE, id="vllm-git"),
    ],
)
def test_the_gate_passes_and_fails(tmp_path, sources, source, python, packages, suite):
    run(tmp_path, UV, "venv", "--python", python, "env")
    run(tmp_path, UV, "pip", "install", "--quiet", "--python", "env", sources[source], *packages)
    passes_and_fails(tmp_path, suite, "virtual:4GiB")


def test_the_ascend_stack_from_a_wheel(tmp_path, sources):
    run(tmp_path, UV, "venv", "tool")
    run(tmp_path, UV, "pip", "install", "--quiet", "--python", "tool", sources["wheel"])
    run(tmp_path, "tool/bin/memprofile", "setup", "--venv", "env")
    (model := tmp_path / "models/Qwen/Qwen3-0.6B").mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(CONFIGS["Qwen/Qwen3-0.6B"]))
    flags = "--memprofile-dry-run", "--memprofile-models=models"
    passes_and_fails(tmp_path, ASCEND_SUITE, "virtual:910b3", *flags)


def run(folder, *command, check=True, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "PYTHONPATH"))}
    env = {**inherited, "MEMPROFILE_CACHE_DIR": str(folder / "cache"), **variables}
    return subprocess.run(command, cwd=folder, env=env, check=check, timeout=1200)


def passes_and_fails(folder, suite, device, *flags):
    (folder / "test_it.py").write_text(suite)
    gate = ("env/bin/pytest", "test_it.py", "--memprofile", f"--memprofile-device={device}", *flags)

    run(folder, "env/bin/memprofile", "doctor", f"--device={device}")
    run(folder, *gate, "--memprofile-accept=the release has it")
    run(folder, *gate, "--memprofile-html=report.html")
    leaking = run(folder, *gate, "--memprofile-json=report.json", check=False, LEAK="1")
    assert leaking.returncode == 1
    tests = json.loads((folder / "report.json").read_text())["tests"]
    assert len(tests) == suite.count("def test_")
    for test in tests:
        assert "layer_growth" in {v["check"] for v in test["verdicts"] if v["status"] == "fail"}
