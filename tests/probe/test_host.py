"""What is counted of a module's host memory."""

import io

import numpy as np
import pytest
from torch import nn

from pytest_memprofile._data.host import GLOBAL, REQUESTS
from pytest_memprofile._data.profile import START_UP
from tests.gallery.toys import MiB, block_of

TABLES = {}
FORMS = {
    "bytes": lambda: bytes(MiB),
    "a stream": lambda: io.BytesIO(bytearray(MiB)),
    "views of one array": lambda: np.split(np.ones(MiB, np.uint8), 4),
    "many": lambda: {n: bytearray(MiB // 64) for n in range(64)},
}


def mebibytes(sizes):
    return {name.partition("[")[0]: round(size / MiB, 1) for name, size in sizes.items()}


@pytest.mark.parametrize("form", FORMS)
def test_each_buffer_is_counted_once_and_a_devices_tensor_is_not(watch, form):
    model = nn.Identity()
    model.staging, model.on_device = FORMS[form](), block_of(MiB)
    assert mebibytes(watch(model, print).host[START_UP].added) == {"instance.staging": 1}


def test_a_global_is_added_by_the_first_and_held_by_all(watch, monkeypatch):
    monkeypatch.setitem(globals(), "TABLES", {})
    first, second = (
        watch(nn.Identity(), lambda: TABLES.setdefault(0, bytes(MiB))).host[REQUESTS]
        for _ in range(2)
    )
    name = f"{GLOBAL}{__name__}.TABLES"
    assert [mebibytes(each.added).get(name) for each in (first, second)] == [1, None]
    assert [mebibytes(each.held).get(name) for each in (first, second)] == [1, 1]
