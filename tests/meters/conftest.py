import pytest

from tests.meters import forked
from tests.meters.rigs import DRIVER, build_rig


@pytest.fixture(params=[f"stand-in {DRIVER}"] if DRIVER else ["cpu", "cuda", "npu"])
def rig(request, tmp_path):
    return build_rig(request.param, tmp_path)


@pytest.fixture
def stand_in(tmp_path):
    return build_rig(f"stand-in {DRIVER}", tmp_path)


@pytest.fixture
def cpu(tmp_path):
    return build_rig("cpu", tmp_path)


def pytest_collection_modifyitems(config, items):
    """A driver has to come before torch, so test_on_drivers.py runs these in another pytest."""
    if not DRIVER:
        elsewhere = [item for item in items if "stand_in" in getattr(item, "fixturenames", ())]
        items[:] = [item for item in items if item not in elsewhere]
        config.hook.pytest_deselected(items=elsewhere)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """On a driver, each test gets a process that has not yet touched the device."""
    if not DRIVER or not {"rig", "stand_in"} & set(pyfuncitem.fixturenames):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    forked.call(lambda: pyfuncitem.obj(**arguments))
    return True
