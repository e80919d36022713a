import dataclasses

import pytest

from pytest_memprofile._devices.spec import parse_device


@pytest.fixture
def device_environment(tmp_path):
    def environment(device, **options):
        spec = parse_device(device, **options)
        return dataclasses.replace(spec, ledger=str(tmp_path / "ledger")).environment()

    return environment
