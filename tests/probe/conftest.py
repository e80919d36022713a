import contextlib
import os
import uuid
from dataclasses import replace

import pytest

from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._probe.watch import watching
from pytest_memprofile._processes import link


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """The real probe and meter around a module, without a pytest run to report to."""
    spec = replace(parse_device("virtual:1GiB"), ledger=str(tmp_path / "ledger"))
    monkeypatch.setitem(link.local_gate, os.getpid(), lambda source: lambda urgent: None)

    def watch(module, run, raises=None):
        expected = pytest.raises(raises) if raises else contextlib.nullcontext()
        with expected, watching(spec, InstanceTag(uuid.uuid4().hex, "watched"), module) as recorder:
            run()
        return recorder.ask("take").profile

    return watch
