"""Engines whose start depends on what a dry run lacks: a package that needs CANN, or values."""

import importlib.metadata

import pytest

pytestmark = pytest.mark.ascend

FLAGS = "--memprofile-dry-run", "--memprofile-accept=it is small", "--memprofile-no-limits"


def gate(project, model, device, *flags, **arguments):
    arguments = {"max_model_len": 1024, "max_num_seqs": 4, **arguments}
    source = f"""
        from tests import full_size
        from tests.kinds.requests import serve

        def test_it(memprofile):
            folder = full_size.folder_of({model!r})
            serve(memprofile.vllm(folder, process="separate", **{arguments}))
    """
    project.write("test_it.py", source)
    return project.gate(*FLAGS, *flags, device=device, timeout=300)


def test_xlite_serves_and_the_report_names_its_stand_in(project):
    run = gate(
        project,
        "Qwen/Qwen3-0.6B",
        "virtual:910b3",
        enforce_eager=True,
        block_size=128,
        hf_overrides={"num_hidden_layers": 2},
        additional_config={"xlite_graph_config": {"enabled": True, "full_mode": True}},
    )
    assert run.status == 0
    assert "a stand-in took the place of xlite" in run.output


def test_warm_up_tells_decode_from_prefill_with_drafts_under_context_parallel(project):
    if importlib.metadata.version("vllm-ascend") == "0.23.0":
        pytest.skip("this release has the V1 runner")
    run = gate(
        project,
        "vllm-ascend/DeepSeek-V3.2-W8A8-Pruning",
        "virtual:a3x4",
        "--memprofile-one-rank",
        enforce_eager=True,
        quantization="ascend",
        block_size=128,
        enable_expert_parallel=True,
        tensor_parallel_size=2,
        prefill_context_parallel_size=2,
        decode_context_parallel_size=4,
        cp_kv_cache_interleave_size=128,
        hf_overrides={"num_nextn_predict_layers": 1},
        speculative_config={"method": "mtp", "num_speculative_tokens": 2},
    )
    assert run.status == 0
