"""Merged entries, against what a made-up engine with both sides' changes would record."""

import random
import re
from dataclasses import replace

import pytest

from pytest_memprofile._baselines.conflict_text import render_conflicts
from pytest_memprofile._baselines.file_format import Key, read_entries
from pytest_memprofile._baselines.merging import merge_entries
from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.sections import abridged, added, largest_unnamed, places_in
from pytest_memprofile._data.sizes import GiB, KiB, MiB

KEY = Key("test_a", "generic 8 GiB (virtual device)", "llm")
PER_TOKEN = 32 * KiB
OLD = ("weights", "load_overshoot", "startup_peak", "requests_peak")
PARTS = ("buffers", "startup_activation", "requests_activation", "requests_kept")


def engine(*, load=None, init=None, lazy=None, temporary=None, budget=4 * GiB, block=MiB):
    """Each argument adds places, or replaces the base's, in MiB."""
    load, init, lazy, temporary = (
        added({name: round(size * MiB) for name, size in {**base, **(more or {})}.items()})
        for base, more in (
            ({"weight": 256}, load),
            ({"logits": 8}, init),
            ({}, lazy),
            ({"gate": 36}, temporary),
        )
    )
    sections = {
        "kept by load": load,
        "kept by init": init,
        "peak of init": init,
        "peak of profile_run": temporary,
        "peak of requests": added({"sample": 16 * MiB}, lazy),
        "kept by requests": lazy,
    }
    sizes = {f"{n}_bytes": sum(places_in(sections, f"{n}_bytes").values()) for n in OLD + PARTS}
    cache = (budget - sizes["startup_peak_bytes"]) // block * block
    return Figures(
        **sizes,
        budget_bytes=budget,
        kv_cache_bytes=cache,
        kv_cache_tokens=cache // PER_TOKEN,
        places=abridged(sections),
    )


def format_1(figures):
    absent = {f"{name}_bytes": None for name in PARTS}
    return replace(figures, **absent, places=None, kv_cache_tokens=None)


BASE = engine()


def merge(*versions):
    base, ours, theirs = ({KEY: figures} if figures else {} for figures in versions)
    merged, swapped = merge_entries(base, ours, theirs), merge_entries(base, theirs, ours)
    assert (merged.conflicts, merged.ours) == (swapped.conflicts, swapped.theirs)
    assert [f.places for f in merged.ours.values()] == [f.places for f in swapped.theirs.values()]
    return merged


def clean(*versions):
    merged = merge(*versions)
    assert (merged.conflicts, merged.ours) == ({}, merged.theirs)
    return merged.ours.get(KEY)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"init": {"a": 8}}, {"init": {"b": 4}}),
        ({"init": {"a": 8}}, {"init": {"b": 8}}),
        ({"init": {"a": 8}}, {"init": {"a": 8}}),
        ({"init": {"a": 8, "b": 2}}, {"init": {"a": 8, "c": 2}}),
        ({"init": {"a": 8}}, {"init": {"a": 8, "logits": 0}}),
        ({"load": {"weight": 128}}, {"load": {"b": 8}}),
        ({"lazy": {"a": 8}}, {"lazy": {"b": 4}}),
        ({"init": {"a": 8}}, {"temporary": {"gate": 72}}),
        ({"init": {"a": 8}, "temporary": {"up": 9}}, {"init": {"b": 8}, "temporary": {"up": 9}}),
    ],
)
def test_the_merge_is_what_the_merged_code_would_record(ours, theirs):
    both = {name: ours.get(name, {}) | theirs.get(name, {}) for name in ours | theirs}
    merged, truth = clean(BASE, engine(**ours), engine(**theirs)), engine(**both)
    assert (merged, merged.places) == (truth, truth.places)


ADDS = engine(init={"a": 8})


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "reason"),
    [
        (BASE, engine(temporary={"a": 8}), engine(temporary={"b": 4}), "peak of profile_run"),
        (BASE, engine(temporary={"a": 8}), engine(temporary={"b": 8}), "peak of profile_run"),
        (BASE, ADDS, engine(init={"a": 4}), 'changed "a" differently'),
        (BASE, engine(init={"logits": 0}), engine(init={"logits": 9}), 'removed "logits"'),
        (BASE, ADDS, engine(budget=3 * GiB), "budget"),
        (BASE, ADDS, None, "one side removed it"),
        (None, ADDS, engine(init={"b": 8}), "both sides added it"),
        (BASE, ADDS, replace(BASE, requests_peak_bytes=None), "removed requests_peak_bytes"),
        (BASE, engine(init={"a": 2048}), engine(init={"b": 2048}), "no room"),
        (BASE, ADDS, replace(engine(load={"b": 1}), context={"dtype": "x"}), "values of"),
        (BASE, ADDS, format_1(engine(load={"b": 4})), "no places"),
        (format_1(BASE), ADDS, engine(init={"b": 4}), "no places"),
        (BASE, engine(load={"other": 8}), engine(load={"other": 8, "b": 2}), "one change or two"),
        (BASE, engine(load={"other": 8}), engine(load={"other": 4}), "one change or two"),
        (BASE, *(replace(BASE, kv_cache_bytes=n * GiB) for n in (1, 2)), "KV cache"),
        (BASE, *(replace(BASE, kv_cache_tokens=n) for n in (100, 200)), "KV cache"),
        (BASE, *(replace(BASE, fragmentation_bytes=n) for n in (1, 2)), "fragmentation"),
    ],
)
def test_what_cannot_be_known_is_a_conflict_that_keeps_both_sides(base, ours, theirs, reason):
    merged = merge(base, ours, theirs)
    assert reason in merged.conflicts[KEY]
    assert (merged.ours.get(KEY), merged.theirs.get(KEY)) == (ours, theirs)


def test_entries_are_added_and_removed():
    assert clean(None, None, BASE) == clean(None, BASE, BASE) == BASE
    assert clean(BASE, None, BASE) is clean(BASE, None, None) is None


def test_an_entry_of_format_1_takes_the_change_of_one_side():
    old = format_1(BASE)
    assert clean(old, old, format_1(ADDS)) == format_1(ADDS)
    assert clean(old, old, ADDS) == clean(old, ADDS, ADDS) == ADDS


def test_a_cache_of_a_set_size_stays_and_a_new_rate_is_followed():
    versions = BASE, ADDS, engine(init={"b": 4})
    fixed = (replace(v, kv_cache_bytes=GiB, kv_cache_tokens=1000) for v in versions)
    assert clean(*fixed).kv_cache_bytes == GiB
    halved = replace(BASE, kv_cache_tokens=2 * BASE.kv_cache_tokens)
    assert clean(BASE, ADDS, halved).kv_cache_tokens == 2 * ADDS.kv_cache_tokens


def test_a_figure_that_was_raised_by_hand_stays_raised():
    raised = replace(BASE, requests_peak_bytes=BASE.requests_peak_bytes + 50 * MiB)
    assert clean(BASE, raised, ADDS).requests_peak_bytes == ADDS.requests_peak_bytes + 50 * MiB


def test_what_sleep_leaves_and_what_layers_keep_add_up():
    def with_buffers(**sizes):
        figures, total = engine(init=sizes), sum(sizes.values())
        return replace(
            figures,
            sleep_left_bytes=total * MiB,
            growth_bytes_per_layer={"requests": {"layers": total * KiB}},
            places=figures.places
            | {"growth of layers in requests": {name: n * KiB for name, n in sizes.items()}},
        )

    assert clean(with_buffers(), with_buffers(a=8), with_buffers(b=8)) == with_buffers(a=8, b=8)


def test_known_faults_merge_by_check_and_subject():
    def fault(subject, size=MiB):
        return Fault(check="teardown", subject=subject, size_bytes=size, reason="why")

    def knowing(figures, *faults):
        return replace(figures, known_faults=faults)

    a, b, c = map(fault, "abc")
    base, other = knowing(BASE, a), engine(init={"b": 8})
    truth = engine(init={"a": 8, "b": 8})
    assert clean(base, knowing(ADDS, b), knowing(other, a, c)) == knowing(truth, b, c)

    merged = merge(base, knowing(ADDS, fault("a", 2), b), knowing(other, fault("a", 3)))
    assert "known teardown fault" in merged.conflicts[KEY]
    assert merged.ours[KEY] == knowing(truth, fault("a", 2), b)
    assert merged.theirs[KEY] == knowing(truth, fault("a", 3), b)


@pytest.mark.parametrize("seed", range(5))
def test_random_buffers_merge_within_the_gates_tolerance(seed):
    rng = random.Random(seed)

    def buffers(prefix, most):
        return {f"{prefix}{n}": rng.uniform(0.6, 30) for n in range(rng.randint(0, most))}

    for _ in range(100):
        old, shared, mine, yours = (
            buffers("o", 20),
            buffers("s", 1),
            buffers("a", 2),
            buffers("b", 2),
        )
        mine |= dict.fromkeys(rng.sample(sorted(old), min(len(old), rng.randint(0, 2))), 0)
        block, phase = rng.choice([1, 4, 7]) * MiB, rng.choice(["load", "init", "lazy"])
        base, ours, theirs, truth = (
            engine(**{phase: old | more}, block=block)
            for more in ({}, shared | mine, shared | yours, shared | mine | yours)
        )
        merged = merge(base, ours, theirs)
        if merged.conflicts:  # only for want of names, in an entry with more than it stores
            assert any(largest_unnamed(v.places) > 512 * KiB for v in (base, ours, theirs))
            continue
        figures = merged.ours[KEY]
        for name in OLD + PARTS:
            assert abs(getattr(figures, f"{name}_bytes") - getattr(truth, f"{name}_bytes")) <= MiB
        assert abs(figures.kv_cache_bytes - truth.kv_cache_bytes) <= block
        assert abs(figures.kv_cache_tokens - truth.kv_cache_tokens) <= block // PER_TOKEN


def test_a_place_that_both_sides_push_into_other_counts_once():
    old = {f"o{n}": 2 + n for n in range(22)}
    changes = {}, {"a": 40}, {"b": 50, "c": 60}, {"a": 40, "b": 50, "c": 60}
    *versions, truth = (engine(load=old | more) for more in changes)
    assert clean(*versions) == truth


@pytest.mark.parametrize("seed", range(20))
def test_any_choice_of_sides_leaves_a_file_with_all_that_merged(seed, tmp_path):
    rng, file = random.Random(seed), tmp_path / "merged.json"
    keys = [KEY._replace(test=test, instance=name) for test in "abc" for name in "xy"]
    choices = None, None, BASE, ADDS, engine(init={"a": 4})
    versions = ({key: f for key in keys if (f := rng.choice(choices))} for _ in range(3))
    merged = merge_entries(*versions)
    text = render_conflicts(merged, file).decode()
    assert all(f"{key.test}, {key.instance} on" in text for key in merged.conflicts)

    def keeping(side):
        hunk = r"(?ms)^<<<<<<< .*?\n(.*?)^=======\n(.*?)^>>>>>>> .*?\n"
        file.write_text(re.sub(hunk, lambda found: found[side()], text))
        return read_entries(file)

    assert (keeping(lambda: 1), keeping(lambda: 2)) == (merged.ours, merged.theirs)
    mixed = keeping(lambda: rng.choice((1, 2)))
    assert all(mixed.get(k) in (merged.ours.get(k), merged.theirs.get(k)) for k in keys)
