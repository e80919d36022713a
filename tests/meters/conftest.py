import pytest

from tests.meters.rigs import EVERY_RIG, STAND_INS, build_rig


@pytest.fixture(params=EVERY_RIG)
def rig(request, monkeypatch, tmp_path):
    return build_rig(request.param, monkeypatch, tmp_path)


@pytest.fixture(params=STAND_INS)
def stand_in(request, monkeypatch, tmp_path):
    return build_rig(request.param, monkeypatch, tmp_path)


@pytest.fixture
def cpu(monkeypatch, tmp_path):
    return build_rig("cpu", monkeypatch, tmp_path)
