"""Works with pytest-benchmark: measures one call of the target, and none of the timed ones."""

from collections.abc import Callable, Iterable
from typing import Any

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._processes.probe_registry import ProbeRegistry

_FIGURES = ("peak_bytes", "weights_bytes", "activation_bytes", "kv_cache_bytes", "budget_bytes")


def spare_timed_rounds(benchmark: Any, probes: ProbeRegistry) -> None:
    """Both of the fixture's forms end in `_raw` or `_raw_pedantic`, whatever calls them."""
    if not getattr(benchmark, "enabled", False):  # the target then runs once, and is measured
        return
    raw, raw_pedantic = benchmark._raw, benchmark._raw_pedantic

    def unmeasured(timed: Callable[[], Any]) -> Any:
        probes.tell_all("pause")
        try:
            return timed()
        finally:
            probes.tell_all("resume")

    def plain(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if probes.clients():
            target(*args, **kwargs)
        return unmeasured(lambda: raw(target, *args, **kwargs))

    def pedantic(target: Callable[..., Any], **options: Any) -> Any:
        if probes.clients():
            setup, teardown = options.get("setup"), options.get("teardown")
            given = options.get("args", ()), options.get("kwargs") or {}
            args, kwargs = (setup and setup()) or given
            target(*args, **kwargs)
            if teardown:
                teardown(*args, **kwargs)
        return unmeasured(lambda: raw_pedantic(target, **options))

    benchmark._raw, benchmark._raw_pedantic = plain, pedantic


def add_figures(benchmark: Any, profiles: Iterable[Profile]) -> None:
    # In place: the saved record holds this very dict.
    benchmark.extra_info["memprofile"] = {
        profile.key: {
            "device": profile.device,
            **{name: getattr(profile, name) for name in _FIGURES},
        }
        for profile in profiles
    }
