"""vLLM keeps tensors that point at a graph's memory and do not own it."""

import pytest

pytestmark = pytest.mark.ascend

SOURCE = """
    import torch, torch_npu

    HOARD = []

    class Engine:
        def __init__(self):
            self.graph_arguments = []

        def serve(self):
            HOARD.append(torch.empty(2**20, device="npu"))
            self.graph_arguments.append(torch_npu._C._weak_ref_tensor(HOARD[-1]))

    def test_it(memprofile):
        engine = memprofile.start(Engine)
        for _ in range(40):
            engine.serve()
"""


def test_a_leak_is_blamed_on_its_owner(project):
    project.write("test_it.py", SOURCE)
    run = project.check("--memprofile-dry-run", device="virtual:910b3")
    said = run.verdict("test_it", "request_leak", "Engine")["message"]
    assert "held by test_it.HOARD" in said
    assert "graph_arguments" not in said
