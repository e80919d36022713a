"""Tells steady growth from a single step, a sawtooth and noise."""

import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise

from pytest_memprofile._data.profile import Shape

MIN_LAYERS = 3  # two steps, so that one of them alone proves nothing
MIN_REQUEST_SAMPLES = 16
_MIN_RISES = 3


def layer_growth(after_layer: Sequence[int]) -> tuple[int, Shape]:
    """The bytes that stay allocated from one layer to the next, and the pattern they make."""
    steps = [after - before for before, after in pairwise(after_layer)]
    rises = [step for step in steps if step > 0]
    if len(rises) < 2:
        return 0, "step" if rises else "flat"
    typical = statistics.median_low(steps)
    if typical > 0 and any(a > 0 and b > 0 for a, b in pairwise(steps)):
        falls = any(step <= -typical for step in steps)
        return typical, "sawtooth" if falls else "steady"
    # Only some layers keep memory. Leave out the largest rise, which may be a one-off buffer.
    net = sum(steps) - max(rises)
    if len(rises) >= _MIN_RISES and 2 * net > sum(rises) - max(rises):
        return net // (len(steps) - 1), "steady"
    return 0, "step"


def mean_layer_growth(after_layer: Sequence[int]) -> int:
    """The whole stack's growth, spread over its layers, one-off buffers aside."""
    steps = [after - before for before, after in pairwise(after_layer)]
    typical = max(statistics.median_low(steps), 0)
    if sum(step > typical for step in steps) >= _MIN_RISES:
        steps.remove(max(steps))
    else:
        steps = [min(step, typical) for step in steps]
    return max(sum(steps) // len(steps), 0)


def request_growth(served: Sequence[int], held: Sequence[int]) -> int:
    """The bytes per request by which `held` is still growing at the end; 0 if it has stopped."""
    # What was never given back afterwards; the first half is left to warm-up.
    floor = list(accumulate(reversed(held), min))[::-1]
    middle = len(floor) // 2
    steps = {i: floor[i] - floor[i - 1] for i in range(max(middle, 1), len(floor))}
    if len(steps) < 2:
        return 0
    total = sum(steps.values()) - max(steps.values())
    real = total / len(steps) / 2  # a smaller step is noise on a plateau
    rises = [i for i, step in steps.items() if step > real]
    if total <= 0 or len(rises) < 2:
        return 0
    longest_pause = max(b - a for a, b in pairwise(rises))
    if len(floor) - 1 - rises[-1] > longest_pause + 1:
        return 0
    requests = (served[-1] - served[min(steps) - 1]) * (len(rises) - 1) / len(rises)
    return round(total / requests)
