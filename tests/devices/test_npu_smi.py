import json
from pathlib import Path

import psutil
import pytest

from pytest_memprofile._backends.npu import npu_smi
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._errors import MemprofileError
from tests.devices.stand_in_drivers import install_program, npu_smi_text

SAMPLES = Path(__file__).parents[3] / "shared" / "npu-smi"
TEXT = npu_smi_text([[(41, 500), (42, 7)], []])


@pytest.fixture
def samples():
    if not SAMPLES.exists():
        pytest.skip("../shared/npu-smi, with outputs of real drivers, is absent")
    return {path.name: npu_smi.parse_listing(path.read_text()) for path in SAMPLES.glob("*.txt")}


def test_outputs_of_real_drivers(samples):
    expected = json.loads((SAMPLES / "expected.json").read_text())
    assert samples.keys() == expected.keys()
    for name, listing in samples.items():
        chips = [
            (c.card, c.number, c.name, c.used_bytes / MiB, c.total_bytes / MiB)
            for c in listing.chips
        ]
        processes = [
            (p.card, p.chip, p.pid, p.name, p.used_bytes / MiB) for p in listing.processes or ()
        ]
        assert chips == [tuple(chip.values()) for chip in expected[name]["chips"]], name
        assert processes == [tuple(row.values()) for row in expected[name]["processes"]], name


def test_no_process_table_is_not_an_empty_one(samples):
    assert samples["310b4_23.0.0_no-process-table.txt"].processes is None
    assert samples["a3_25.2.1_container_idle.txt"].processes == ()


def test_the_container_pid_column(samples):
    (process,) = samples["910b2_26.0.rc1_container-pid-column.txt"].processes
    assert (process.pid, process.container_pid) == (1504884, 412309)


@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", " \r\n"), f"[INFO] hello\n{TEXT}"])
def test_processes_are_found_on_their_chip(text):
    listing = npu_smi.parse_listing(text)
    found = [[(p.pid, p.used_bytes) for p in listing.processes_on(chip)] for chip in listing.chips]
    assert found == [[(41, 500 * MiB), (42, 7 * MiB)], []]


def test_a_process_name_may_hold_the_separator():
    process = npu_smi.parse_listing(TEXT.replace("python", "a|b")).processes[0]
    assert (process.name, process.used_bytes) == ("a|b", 500 * MiB)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Usage: npu-smi <command>",
        TEXT.replace("NPU   Name", "NPU ID | Name"),
        TEXT.replace("HBM-Usage(MB)", "HBM-Usage(GB)"),
        TEXT.replace("Process memory(MB)", "Process memory(GB)"),
        TEXT.replace("Process id", "PID"),
        TEXT.replace("507/ 65536", "NA"),
        TEXT.replace("| 500 |", "| NA |"),
        TEXT.replace("| 0 0 | 41", "| 9 0 | 41"),
        "\n".join(TEXT.splitlines()[:4]),
    ],
    ids=range(10),
)
def test_something_new_is_an_error(text):
    with pytest.raises(MemprofileError, match="cannot read what `npu-smi info` printed"):
        npu_smi.parse_listing(text)


def test_a_hanging_tool_is_ended_with_its_children(machine, monkeypatch):
    monkeypatch.setattr(npu_smi, "TIMEOUT_SECONDS", 0.5)
    install_program(machine, "npu-smi", f"sleep 60 & echo $! > {machine}/child; wait")
    with pytest.raises(MemprofileError, match=r"did not answer in 0\.5 s"):
        npu_smi.read_npu_smi()
    try:
        child = psutil.Process(int((machine / "child").read_text()))
        assert child.status() == psutil.STATUS_ZOMBIE or child.wait(10) is None
    except psutil.NoSuchProcess:
        pass


def test_a_tool_that_cannot_run(machine):
    install_program(machine, "npu-smi", "").write_bytes(b"\0")
    with pytest.raises(MemprofileError, match=r"cannot run .*npu-smi"):
        npu_smi.read_npu_smi()
