import dataclasses

import pytest

from pytest_memprofile._devices.spec import parse_device


@pytest.fixture
def account(tmp_path, monkeypatch):
    """An open account on an 80 GiB device in a dry run."""
    from pytest_memprofile._meters.cpu import CpuMeter

    spec = parse_device("virtual:80GiB", dry_run=True)
    spec = dataclasses.replace(spec, ledger=str(tmp_path / "ledger"))
    for name, value in spec.environment().items():
        monkeypatch.setenv(name, value)
    account = CpuMeter(spec).open_account()
    account.enter()
    yield account
    account.exit()
    account.close()
