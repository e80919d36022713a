"""Baseline files as people, editors and git leave them."""

import codecs
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._baselines.file_format import MAX_BYTES, Key, read_entries
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._errors import MemprofileError
from tests.baselines.files import snapshot
from tests.reports.samples import record

# Written by the first release. Every later one must open it, so never change it.
FORMAT_1 = Path(__file__).with_name("format_1.json")
TEXT = FORMAT_1.read_text(encoding="utf-8")
CACHE = '"kv_cache_bytes": "1.5 GiB"'


def test_format_1_still_opens():
    assert read_entries(FORMAT_1) == {
        Key("TestEngine::test_start[视觉]", "Ascend910B3 64 GiB (real device)", "llm (rank 1)"): (
            Figures(
                weights_bytes=269_030_016,
                load_overshoot_bytes=0,
                startup_peak_bytes=512 * MiB,
                requests_peak_bytes=300 * MiB + 1,
                budget_bytes=2 * GiB,
                kv_cache_bytes=1536 * MiB,
                fragmentation_bytes=1000,
                growth_bytes_per_layer={"profile_run": {"model.layers": 0, "visual.blocks": 2560}},
                context={"torch": "2.10.0", "vllm": "0.23.0"},
            )
        ),
        Key("test_encoder", "virtual 4 GiB (virtual device)", "vit"): Figures(weights_bytes=MiB),
    }


def reversed_keys(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))))


def with_cache(value):
    assert CACHE in TEXT
    return TEXT.replace(CACHE, f'"kv_cache_bytes": {value}').encode()


SAME = {
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "BOM": codecs.BOM_UTF8 + TEXT.encode(),
    "UTF-16": TEXT.encode("utf-16"),
    "other key order, on one line, escaped": reversed_keys(TEXT).encode(),
    "lower case": with_cache('"1.5 gib"'),
    "no space": with_cache('"1536MIB"'),
    "a number": with_cache(1536 * MiB),
    "a float": with_cache("1.610612736e9"),
    "a quoted number": with_cache(f'"{1536 * MiB}"'),
}


@pytest.mark.parametrize("form", SAME)
def test_saved_forms_read_the_same(tmp_path, form):
    (file := tmp_path / "saved.json").write_bytes(SAME[form])
    assert read_entries(file) == read_entries(FORMAT_1)


CONFLICT = f"<<<<<<< HEAD\n{CACHE},\n=======\n{CACHE},\n>>>>>>> main\n"
REFUSED = {
    "'kv_cache_bytes': '1.5G' is ambiguous": with_cache('"1.5G"'),
    "'kv_cache_bytes': '1,5 GiB' is not a size": with_cache('"1,5 GiB"'),
    "'kv_cache_bytes': 1.5 is not a whole number": with_cache(1.5),
    "'kv_cache_bytes': True is not a size": with_cache("true"),
    "NaN, which is not a usable number": with_cache("NaN"),
    "too large": with_cache("9" * 5000),
    "'kv_cache': unknown figure": TEXT.replace("kv_cache_bytes", "kv_cache").encode(),
    "'vit': weights_bytes is missing": TEXT.replace('"1 MiB"', "null").encode(),
    "'torch': expected text": TEXT.replace('"2.10.0"', "2.10").encode(),
    "the key 'kv_cache_bytes' twice": with_cache(f"1, {CACHE}"),
    r"merge conflict \(line 12\)": re.sub(f" +{CACHE},\n", CONFLICT, TEXT).encode(),
    "has format 4.*upgrade": TEXT.replace('"format": 1', '"format": 4').encode(),
    'needs "format": 3': b"[]",
    "'tests': expected a JSON object": b'{"format": 1, "tests": []}',
    "'test': unknown key": b'{"format": 1, "test": {}}',
    "not valid JSON.*line": TEXT[:200].encode(),
    "not valid JSON.*char 0": b"",
    "not valid JSON.*utf-8": TEXT.encode("gbk"),
    "not valid JSON.*(recursion|overflow)": b"[" * 1_000_000,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_bad_file_is_named_and_never_overwritten(tmp_path, reason):
    (file := tmp_path / "test_x.json").write_bytes(REFUSED[reason])
    baselines, test = BaselineStore(tmp_path), record("test_x.py::test_a")

    with pytest.raises(MemprofileError, match=reason) as raised:
        baselines.lookup(test.id, test.instances)
    assert str(file) in str(raised.value)
    with pytest.raises(MemprofileError, match=reason):
        baselines.update([record("test_a.py::test_a"), test])
    assert snapshot(tmp_path) == {"test_x.json": REFUSED[reason]}


def test_a_huge_file_is_refused_unread(tmp_path):
    file = shutil.copy(FORMAT_1, tmp_path)
    os.truncate(file, MAX_BYTES + 1)
    with pytest.raises(MemprofileError, match="the limit is 128 MiB"):
        read_entries(Path(file))


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    with pytest.raises(MemprofileError, match="not a regular file"):
        read_entries(tmp_path / "pipe.json")
