"""A close look at a few requests during which host memory is growing."""

import tracemalloc

from pytest_memprofile._data.profile import Kept
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._meters.sites import describe_line, is_plumbing
from pytest_memprofile._probe.holders import Roots, Walk, collector_paused, loaded_modules

_WORTH_NAMING = 8 * KiB


def start_inspection() -> bool:
    """False if someone else is using tracemalloc."""
    if tracemalloc.is_tracing():
        return False
    tracemalloc.start()
    return True


def finish_inspection(requests: int, roots: Roots) -> tuple[Kept, ...]:
    """The line that has left the most behind since the start, per request."""
    try:
        if not tracemalloc.is_tracing():
            return ()
        lines = tracemalloc.take_snapshot().statistics("lineno")
        top = next((s for s in lines if not is_plumbing(s.traceback[0].filename)), None)
        if top is None or top.size < _WORTH_NAMING * requests:
            return ()
        origin = top.traceback[0]
        kind, holder = _find(origin, roots)
        line = describe_line(origin.filename, origin.lineno, "").removesuffix(" in ")
        return (
            Kept(max(top.count // requests, 1), top.size // requests, kind, None, line, holder),
        )
    finally:
        tracemalloc.stop()


def _find(origin: tracemalloc.Frame, roots: Roots) -> tuple[str | None, str | None]:
    with collector_paused():
        for everywhere in (False, True):
            walk = Walk(
                {**roots, **loaded_modules()} if everywhere else roots, everywhere=everywhere
            )
            for candidate in walk:
                made_at = tracemalloc.get_object_traceback(candidate)
                if made_at and made_at[0] == origin:
                    return type(candidate).__name__, walk.path_to(candidate)
    return None, None
