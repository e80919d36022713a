import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._baselines.file_format import Key, read_entries, render_entries
from pytest_memprofile._cli.inputs import read_all
from pytest_memprofile._data.figures import SIZES, Figures
from pytest_memprofile._reports import write_report
from tests.baselines.files import snapshot
from tests.reports.samples import NPU, VIRTUAL, encoder, record, report

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)

names = st.text(max_size=8)
sizes = st.integers(-(2**50), 2**50)
figures = st.builds(
    Figures,
    **{name: sizes if name == "weights_bytes" else st.none() | sizes for name in SIZES},
    growth_bytes_per_layer=st.dictionaries(
        names, st.dictionaries(names, sizes, max_size=2), max_size=2
    ),
    context=st.dictionaries(names, names, max_size=2),
)
profiles = st.builds(
    encoder,
    names,
    growth=st.integers(0, 2**24),
    weights=st.integers(0, 2**36),
    device=st.sampled_from([VIRTUAL, NPU]),
    rank=st.integers(0, 1),
)
records = st.builds(
    lambda module, test, profile: record(f"{module}::test_{test}", profile),
    st.sampled_from(["test_a.py", "a b/test_a.py", "测试/test_b.py"]),
    names,
    profiles,
)


@seeded
@given(st.dictionaries(st.builds(Key, names, names, names), figures, max_size=3))
def test_entries_read_back_to_the_byte(entries):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "test_x.json")
        file.write_bytes(render_entries(entries, file))
        assert read_entries(file) == entries


@seeded
@given(st.lists(records, min_size=1, max_size=8, unique_by=lambda test: test.id), st.randoms())
def test_one_update_many_updates_and_merged_shards_write_the_same_bytes(tests, random):
    shuffled = random.sample(tests, len(tests))
    with tempfile.TemporaryDirectory() as folder:
        once, singly, merged, shards = (Path(folder, name) for name in "abcd")
        BaselineStore(once).update(tests)
        for test in shuffled:
            BaselineStore(singly).update([test])
        for shard in range(3):
            write_report(report(*shuffled[shard::3]), "json", f"{shards}/")
        BaselineStore(merged).update(read_all([str(shards)]).tests)

        assert snapshot(once) == snapshot(singly) == snapshot(merged)
        assert BaselineStore(once).update(shuffled) == []
        for test in tests:
            assert BaselineStore(once).lookup(test.id, test.instances) == test.baselines
