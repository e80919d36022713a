import pytest

from pytest_memprofile._backends import ACCELERATORS, interface
from pytest_memprofile._backends.host_locks import FILE_VARIABLE
from pytest_memprofile._backends.npu import npu_smi


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A folder that is both /dev and PATH of a machine with no accelerator yet."""
    monkeypatch.setattr(interface, "DEVICE_NODES", tmp_path)
    monkeypatch.setattr(npu_smi, "_USUAL_FOLDERS", ())
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(FILE_VARIABLE, str(tmp_path / "leases"))
    for variable in (kind.variable for kind in ACCELERATORS.values()):
        monkeypatch.setenv(variable, "")  # so that whatever a test sets is undone
        monkeypatch.delenv(variable)
    return tmp_path
