"""--memprofile-memory-only and --memprofile-models."""

import json

import pytest

from pytest_memprofile._simulation.models.tokenizer import write_tokenizer

pytestmark = pytest.mark.long

SUITE = """
    import os, pytest, torch
    from pytest_memprofile._simulation.refusals import refuse

    def model():
        return torch.nn.Linear(1024, int(os.environ.get("WIDTH", 1024)))

    def test_wrong_text(memprofile):
        assert memprofile.start(model)(torch.ones(1024)).shape == ()

    def test_own_error(memprofile):
        memprofile.start(model)(torch.ones(1024))
        raise KeyError("Paris")

    def test_does_not_start(memprofile):
        memprofile.start(lambda: 1 / 0)

    def test_dies(memprofile):
        memprofile.start(model, process="separate").run(lambda _: os._exit(3))

    def test_model_raises(memprofile):
        memprofile.start(model)(torch.ones(3))

    def test_out_of_memory(memprofile):
        with memprofile.watch(model()):
            torch.empty(2**40)

    class Plain:
        def serve(self, fits=True):
            if not fits:
                raise RuntimeError("no room")
            return {"text": "Paris"}

        def stream(self):
            yield self.serve(fits=False)

    class Watched(torch.nn.Linear):
        serve = Plain.serve

    PROCESSES = pytest.mark.parametrize("process", ["same", "separate"])

    @PROCESSES
    def test_plain_engine_raises(memprofile, process):
        memprofile.start(Plain, process=process).serve(fits=False)

    def test_stream_raises(memprofile):
        list(memprofile.start(Plain).stream())

    def test_raises_under_run(memprofile):
        memprofile.start(Plain).run(lambda engine: engine.serve(fits=False))

    def test_watched_method_raises(memprofile):
        with memprofile.watch(module := Watched(8, 8)):
            module.serve(fits=False)

    @PROCESSES
    def test_own_error_under_run(memprofile, process):
        memprofile.start(Plain, process=process).run(lambda engine: engine.serve()["tokens"])

    def test_stops_in_a_loop(memprofile):
        engine = memprofile.start(model)
        for turn in range(1, 5):
            engine(torch.ones(1024))
            assert turn < int(os.environ.get("TURNS", 3))

    def test_stops_between_engines(memprofile):
        memprofile.start(Plain)
        assert "TURNS" not in os.environ
        memprofile.start(model)

    def test_ends_sooner(memprofile):
        engine = memprofile.start(Plain)
        for _ in range(int(os.environ.get("TURNS", 3))):
            engine.serve()

    def test_starts_nothing():
        assert False

    def test_not_simulated(memprofile):
        if not os.environ.get("SIMULATED"):
            raise refuse("the virtual NPU has no npu_new")
        memprofile.start(model)
"""
ONLY = ("--memprofile-memory-only", "-rA")


@pytest.fixture(scope="module")
def recorded(module_project):
    module_project.write("test_it.py", SUITE)
    return module_project.update(*ONLY)


@pytest.mark.parametrize(
    "test",
    [
        *("test_wrong_text", "test_own_error", "test_stops_in_a_loop"),
        *("test_own_error_under_run[same]", "test_own_error_under_run[separate]"),
    ],
)
def test_a_tests_own_failure_does_not_count_and_it_is_recorded(recorded, module_project, test):
    assert recorded.passed(test.partition("[")[0])
    assert test in json.loads(module_project.baselines()["test_it.json"])["tests"]


@pytest.mark.parametrize(
    "test",
    [
        *("does_not_start", "dies", "model_raises", "out_of_memory", "starts_nothing"),
        *("plain_engine_raises[same]", "plain_engine_raises[separate]", "stream_raises"),
        *("raises_under_run", "watched_method_raises"),
    ],
)
def test_an_engine_that_does_not_start_or_dies_still_fails(recorded, test):
    assert f"FAILED test_it.py::test_{test}" in recorded.output


def test_one_that_stops_sooner_fails_and_is_not_recorded(recorded, module_project):
    before = module_project.baselines()
    chosen = ("--memprofile-prune", "-k", "stops or sooner or wrong_text", "-n1")
    run = module_project.update(*ONLY, *chosen, env={"TURNS": "2"})
    said = run.verdict("test_stops_in_a_loop", "stopped_early")["message"]
    assert "model got 2 of 3 requests" in said
    assert "test_it.py:" in said
    assert run.failures("test_stops_between_engines") == {("stopped_early", "model")}
    assert run.passed("test_ends_sooner")
    assert run.passed("test_wrong_text")
    assert "test_stops_in_a_loop: no baseline can fix stopped_early" in run.output
    was, now = (
        json.loads(each["test_it.json"])["tests"] for each in (before, module_project.baselines())
    )
    assert {test for test in was if was[test] != now[test]} <= {"test_ends_sooner"}


def test_what_cannot_be_simulated_is_skipped_and_counted(recorded):
    assert "1 skipped" in recorded.output
    assert "1 × the virtual NPU has no npu_new" in recorded.output


def test_memory_is_still_judged_and_a_recorded_test_is_not_skipped(recorded, module_project):
    module_project.update(*ONLY, "-k", "not_simulated", env={"SIMULATED": "1"})
    run = module_project.gate(*ONLY, "-k", "wrong_text or not_simulated", env={"WIDTH": "4096"})
    assert ("peak", "model") in run.failures("test_wrong_text")
    assert "FAILED test_it.py::test_not_simulated" in run.output


def test_a_dry_run_skips_a_kernels_test_of_values(project):
    source = """
        import torch

        def test_kernel():
            torch.testing.assert_close(torch.ones(2), torch.zeros(2))

        def test_other():
            assert False
    """
    project.write("test_it.py", source)
    output = project.gate(*ONLY, "--memprofile-dry-run").output
    assert "1 × it starts no engine" in output
    assert "FAILED test_it.py::test_other" in output
    assert "2 failed" in project.gate(*ONLY).output


def test_without_the_flag_assertions_count(recorded, module_project):
    assert module_project.gate("-k", "wrong_text").status == 1


def test_a_stand_in_tokenizer_has_each_placeholder_that_gemmas_processor_reads(tmp_path):
    import transformers

    roles = "image", "boi", "eoi", "audio", "boa", "eoa"
    ids = {f"{role}_token_id": 2000 + number for number, role in enumerate(roles)}
    write_tokenizer({"model_type": "gemma4", **ids}, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert {name: getattr(tokenizer, name) for name in ids} == ids


def test_a_dry_run_reads_the_models_folder_and_downloads_no_weights(project):
    config = {
        "model_type": "llama",
        "vocab_size": 32000,
        "hidden_size": 64,
        "num_attention_heads": 2,
    }
    project.write("models/org/tiny/config.json", json.dumps(config))
    project.write("models/org/tiny@v2/config.json", json.dumps(config | {"hidden_size": 128}))
    source = """
        import os, huggingface_hub, pytest, transformers
        from pytest_memprofile import MemprofileError
        from tests.models import SMOLLM

        def test_local():
            assert transformers.AutoConfig.from_pretrained("org/tiny").hidden_size == 64
            assert huggingface_hub.snapshot_download("org/tiny").endswith("org/tiny")
            tokenizer = transformers.AutoTokenizer.from_pretrained("org/tiny")
            text = "The capital of France is 巴黎."
            assert tokenizer.decode(tokenizer.encode(text)) == text
            assert len(tokenizer.encode(text)) < len(text.encode()) * 0.7
            chat = tokenizer.apply_chat_template([dict(role="user", content="Hi")], tokenize=False)
            assert "Hi" in chat

        def test_revision():
            load = transformers.AutoConfig.from_pretrained
            assert load("org/tiny", revision="main").hidden_size == 64
            assert load("org/tiny", revision="v2").hidden_size == 128
            assert huggingface_hub.snapshot_download("org/tiny", revision="v2").endswith("@v2")

        @pytest.mark.parametrize("other", [{"revision": "v3"}, {"repo_type": "dataset"}])
        def test_what_the_folder_lacks_is_left_to_the_hub(other):
            with pytest.raises(huggingface_hub.errors.LocalEntryNotFoundError):
                huggingface_hub.snapshot_download("org/tiny", local_files_only=True, **other)

        def test_hub(tmp_path):
            files = os.listdir(huggingface_hub.snapshot_download(SMOLLM, cache_dir=tmp_path))
            assert "config.json" in files and "model.safetensors" not in files
            with pytest.raises(MemprofileError, match="downloads no weights"):
                huggingface_hub.hf_hub_download(SMOLLM, "model.safetensors", cache_dir=tmp_path)
    """
    project.write("test_it.py", source)
    assert project.gate("--memprofile-dry-run", "--memprofile-models=models").status == 0
    assert [path.name for path in (project.path / "models/org/tiny").iterdir()] == ["config.json"]
    assert "is not a folder" in project.gate("--memprofile-models=absent").output
