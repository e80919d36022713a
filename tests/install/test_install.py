"""The gate in clean environments, outside the checkout. The git URL installs what is committed."""

import json
import os
import subprocess

import pytest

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
        "HuggingFaceTB/SmolLM2-135M-Instruct", gpu_memory_utilization=0.4, dtype="float32",
        max_model_len=256, max_num_batched_tokens=256, max_num_seqs=4,
    )
    from vllm import SamplingParams

    (answer,) = llm.generate("The capital of France is", SamplingParams(temperature=0))
    assert "Paris" in answer.outputs[0].text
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
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "PYTHONPATH"))}

    def run(*command, check=True, **variables):
        env = {**inherited, "MEMPROFILE_CACHE_DIR": str(tmp_path / "cache"), **variables}
        return subprocess.run(command, cwd=tmp_path, env=env, check=check, timeout=1200)

    run(UV, "venv", "--python", python, "env")
    run(UV, "pip", "install", "--quiet", "--python", "env", sources[source], *packages)
    (tmp_path / "test_it.py").write_text(suite)
    gate = ("env/bin/pytest", "test_it.py", "--memprofile", "--memprofile-device=virtual:4GiB")

    run("env/bin/memprofile", "doctor", "--device=virtual:4GiB")
    run(*gate, "--update-baselines")
    run(*gate, "--memprofile-html=report.html")
    assert run(*gate, "--memprofile-json=report.json", check=False, LEAK="1").returncode == 1
    tests = json.loads((tmp_path / "report.json").read_text())["tests"]
    assert len(tests) == suite.count("def test_")
    for test in tests:
        assert "layer_growth" in {v["check"] for v in test["verdicts"] if v["status"] == "fail"}
