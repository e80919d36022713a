from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_memprofile._data.trends import layer_growth, request_growth

seeded = settings(derandomize=True, max_examples=60, database=None, deadline=None)
sizes = st.integers(1, 2**30)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([0, 0, 0, 0], (0, "flat")),
        ([-5, -9, 0, -1], (0, "flat")),
        ([0, 900, 0, 0], (0, "step")),
        ([700, 0, 0, 900, 0, 0], (0, "step")),
        ([8, -8, 8, -8, 8], (0, "step")),
        ([8, 8], (8, "steady")),
        ([908, 8, 8, 8], (8, "steady")),
        ([8, 0, 0, 8, 0, 0, 8, 0, 0], (2, "steady")),
        ([8, 8, 8, -24, 8, 8, 8, -24], (8, "sawtooth")),
    ],
)
def test_shapes_of_layer_growth(steps, expected):
    assert layer_growth(list(accumulate(steps, initial=1000))) == expected


@seeded
@given(st.integers(0, 2**30), sizes, st.integers(3, 80), st.data())
def test_one_step_never_changes_the_slope_of_layers(slope, step, layers, data):
    at = data.draw(st.integers(1, layers - 1))
    assert layer_growth([n * slope + step * (n >= at) for n in range(layers)])[0] == slope


@seeded
@given(st.integers(0, 2**20), sizes, st.integers(0, 49))
def test_one_step_never_changes_the_slope_of_requests(slope, step, at):
    held = [n * slope + step * (n >= at) for n in range(50)]
    assert request_growth(range(50), held) == slope


@seeded
@given(sizes, st.integers(1, 45))
def test_a_cache_that_fills_and_stops_is_no_leak(size, capacity):
    assert request_growth(range(50), [size * min(n, capacity) for n in range(50)]) == 0


def test_a_leak_on_every_fifth_request_is_spread_over_them():
    assert request_growth(range(60), [500 * (n // 5) for n in range(60)]) == pytest.approx(100, 0.1)
