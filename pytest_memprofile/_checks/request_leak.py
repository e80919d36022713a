"""`request_leak`: memory that grows with each request, on the device or on the host."""

from pytest_memprofile._checks.case import Case, Finding, message, not_measured
from pytest_memprofile._checks.evidence import CYCLE, is_in_cycles, kept_lines, sparkline
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._data.trends import MIN_REQUEST_SAMPLES, request_growth


def request_leak(case: Case) -> Finding:
    requests = case.profile.requests
    if requests is None:
        return not_measured("the test made no request")
    if len(requests.served) < MIN_REQUEST_SAMPLES:
        return not_measured(f"it takes {MIN_REQUEST_SAMPLES} requests, made one after another")
    sides = {
        "device": (requests.device_bytes, requests.outlived_on_device, requests.kept_on_device),
        "host": (requests.host_bytes, requests.outlived_on_host, requests.kept_on_host),
    }
    growth = {}
    for side, (held, outlived, _) in sides.items():
        climb = request_growth(requests.served, held)
        growth[side] = climb if outlived is None else min(climb, outlived)
    allowed = case.tolerance.of(case.profile.weights_bytes)
    bounded = {side: sum(k.total_bytes for k in sides[side][2] if k.bound) for side in sides}
    # Growth and its holders are measured over different requests, so they agree only roughly.
    leaking = [s for s in sides if growth[s] - bounded[s] > max(allowed, bounded[s] // 10)]
    highest = "device" if growth["device"] > allowed else max(growth, key=growth.__getitem__)
    side = leaking[0] if leaking else highest
    if growth[side] <= allowed:
        text = f"keeps {format_size(growth[side])} a request over {requests.count} requests"
        return Finding("pass", text, growth[side], allowed)
    held, _, kept = sides[side]
    headline = (
        f"{case.profile.name} keeps {format_size(growth[side])} more {side} memory "
        f"after every request (allowed {format_size(allowed)})"
    )
    evidence = [
        (f"over {requests.count} requests  ", sparkline(held)),
        *kept_lines("kept", kept, each=" a request"),
    ]
    if not leaking:
        holder = next(f"{k.holder} ({k.bound})" for k in kept if k.bound)
        headline = f"{headline}, in a bounded cache that is still filling: {holder}"
        evidence.append(("fix", "make enough requests to fill it, which shows that it evicts"))
    elif is_in_cycles(kept) or (
        side == "device" and 2 * requests.collected_bytes > max(held) - held[0]
    ):
        evidence += CYCLE
    else:
        evidence.append(
            ("fix", "bound the cache; if it is bounded, make enough requests to fill it")
        )
    return Finding(
        "fail" if leaking else "warn", message(headline, evidence), growth[side], allowed
    )
