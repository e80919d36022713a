"""Each device as a bar of its instances against their budgets."""

from collections.abc import Iterable, Iterator

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.html.markup import Html, tag


def device_bars(profiles: Iterable[Profile]) -> Iterator[Html]:
    devices: dict[tuple[str, int], list[Profile]] = {}
    for profile in profiles:
        devices.setdefault((profile.device, profile.device_info.index), []).append(profile)
    for (label, index), tenants in sorted(devices.items()):
        yield _device(f"Device {index}: {label}", tenants)


def _device(title: str, tenants: list[Profile]) -> Html:
    total = tenants[0].device_info.total_bytes
    # Instances that ran one after another can add up to more than the device.
    scale = max(total, sum(map(_extent, tenants)))
    slots = [
        tag("div", "slot", _bar(profile), tag("span", "", profile.key), style=_width(size, scale))
        for profile in tenants
        if (size := _extent(profile)) > 0
    ]
    peaks = sum(profile.peak_bytes for profile in tenants)
    return tag(
        "section",
        "device",
        tag(
            "div",
            "caption",
            tag("h3", "", title),
            tag("span", "muted", f"peaks add up to {format_size(peaks)} of {format_size(total)}"),
        ),
        tag("div", "slots", tag("div", "track", style=_width(total, scale)), slots),
    )


def breakdown(profile: Profile) -> Html:
    """One instance's bar at full width, with its figures as the legend."""
    legend = [
        tag("li", "", tag("i", kind), f"{name} ", tag("b", "", format_size(size)))
        for kind, name, size in _parts(profile)
    ]
    if profile.budget_bytes is not None:
        budget = tag("b", "", format_size(profile.budget_bytes))
        legend.append(tag("li", "", tag("i", "limit"), "budget ", budget))
    return tag("div", "breakdown", _bar(profile), tag("ul", "legend", legend))


def _bar(profile: Profile) -> Html:
    extent, parts = _extent(profile), _parts(profile)
    # Parts that did not peak together can add up to more than the peak.
    together = max(profile.peak_bytes, sum(size for _, _, size in parts))
    held = [
        tag("i", kind, style=_width(size, together), title=f"{name} {format_size(size)}")
        for kind, name, size in parts
    ]
    budget = []
    if profile.budget_bytes is not None:
        # The budget covers neither graphs nor what the driver took before it began.
        excess = extent - profile.graph_bytes - profile.driver_bytes - profile.budget_bytes
        budget.append(tag("div", "budget", style=_width(profile.budget_bytes, extent)))
        if excess > 0:
            budget.append(tag("div", "excess", style=_width(excess, extent)))
    return tag(
        "div",
        "bar",
        tag("div", "held", held, style=_width(profile.peak_bytes, extent)),
        budget,
        role="img",
        aria_label=f"{profile.key} peaks at {format_size(profile.peak_bytes)}",
    )


def _parts(profile: Profile) -> list[tuple[str, str, int]]:
    parts = [
        ("weights", "weights", profile.weights_bytes),
        ("activation", "activation", profile.activation_bytes),
        ("cache", "KV cache", profile.kv_cache_bytes or 0),
        ("graphs", "graphs", profile.graph_bytes),
        ("outside", "outside torch", profile.outside_torch_bytes),
    ]
    parts.append(("other", "other", profile.peak_bytes - sum(size for _, _, size in parts)))
    return [(kind, name, size) for kind, name, size in parts if size > 0]


def _extent(profile: Profile) -> int:
    return max(profile.peak_bytes, profile.budget_bytes or 0)


def _width(part: int, whole: int) -> str:
    return f"width:{100 * part / (whole or 1):.2f}%"
