import pickle

import pytest
import torch

SUITE = """
import torch

def build():
    return torch.nn.Linear(1024, 1024, device="cuda")

def test_it(memprofile):
    memprofile.start(build, name="../a/b")(torch.empty(512, 1024, device="cuda"))
"""


@pytest.mark.long
@pytest.mark.skipif(not torch.version.cuda, reason="torch is not a CUDA build")
def test_pytorchs_viewer_reads_each_snapshot(project):
    from torch.cuda._memory_viz import segsum, trace_plot

    project.write("test_it.py", SUITE)
    assert project.update("--memprofile-snapshots=saved", device="virtual:cuda").status == 0
    files = (project.path / "saved/test_it.py.test_it").iterdir()
    saved = {file.stem.rpartition("-")[2]: pickle.loads(file.read_bytes()) for file in files}
    assert saved.keys() == {"load", "request"}
    sizes = {name: [e["size"] for e in each["device_traces"][0]] for name, each in saved.items()}
    assert (4 * 2**20 in sizes["load"], 2 * 2**20 in sizes["request"]) == (True, True)
    assert "MemoryViz" in trace_plot(saved["request"])
    assert "total_allocated" in segsum(saved["request"])
    events = saved["load"]["device_traces"][0]
    frames = [frame["name"] for event in events for frame in event.get("frames", ())]
    assert "build" in frames


def test_the_generic_device_has_none_to_save(project):
    run = project.gate("--memprofile-snapshots=saved")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "no allocator to take a snapshot of" in run.output
