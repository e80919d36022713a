"""The peak of each kind of step, over one scenario of the gate's workload."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator

from pytest_memprofile._data.places import Place, Sizes
from pytest_memprofile._data.profile import Step, StepKind
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._meters.sites import site_among
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.places import PlaceLog
from pytest_memprofile._probe.retention import find_near, group_blocks, held_only_by
from pytest_memprofile._probe.tracing import LARGE, Tracing
from pytest_memprofile._processes import link

_LARGEST_SHOWN = 4


class StepLog:
    def __init__(
        self, account: Account, tracing: Tracing, last_of_start_up: int, roots: Callable[[], Roots]
    ) -> None:
        self._account, self._tracing, self._roots = account, tracing, roots
        self._last_of_start_up = last_of_start_up
        self._places = PlaceLog(account)
        self._open: list[StepKind] = []  # an encoder runs inside a forward pass, and so on
        self._highest: dict[StepKind, tuple[int, list[Block]]] = {}
        self._before: set[Block] = set()
        self._the_tests = held_only_by(link.test_objects(), self._since_start_up(), roots())

    @property
    def places(self) -> dict[str, Place]:
        return dict(self._places.known)

    def trace(self, wanted: bool) -> None:
        self._tracing.want(self, LARGE if wanted else None)

    def begin_scenario(self) -> None:
        self._highest, self._before = {}, set(self._account.blocks())
        self._account.take_peak()
        self._account.take_peak_blocks()

    @contextlib.contextmanager
    def step(self, kind: StepKind, refused: Callable[[Exception], int]) -> Iterator[None]:
        """`refused` reads from an error how many more bytes the step had asked for."""
        if self._open:
            self._take_peak()
        self._open.append(kind)
        more = None
        try:
            yield
        except Exception as error:
            if size := refused(error):
                frames = traceback.extract_tb(error.__traceback__)[::-1]
                site = site_among((each.filename, each.lineno or 0, each.name) for each in frames)
                more = Block(0, size, self._account.device.index, 0, site and site.line, site=site)
            raise
        finally:
            self._take_peak(more)
            self._open.pop()

    def end_scenario(self, outside_torch: int) -> tuple[Step, ...]:
        """Call with the engine idle. `outside_torch` is the part of its KV cache that is."""
        live, held = set(self._account.blocks()), self._account.usage().requested
        the_tests = sum(block.size for block in self._the_tests & live)
        steps = []
        for kind, (peak, blocks) in self._highest.items():
            # What stays is left out, since the tests' requests may or may not have made it first.
            later = sum(b.size for b in live - self._before - set(blocks) if b.line and blocks)
            freed = [block for block in blocks if block not in live]
            places = self._places.whole(
                freed, max(peak - held + later, sum(b.size for b in freed if b.site))
            )
            largest = group_blocks(freed)[:_LARGEST_SHOWN]
            steps.append(Step(kind, peak + outside_torch - the_tests, places, largest))
        return tuple(steps)

    def kept(self, idle_bytes: int, shared: Roots) -> Sizes:
        """What it holds now beyond what start-up left, whoever's requests made it."""
        blocks = self._since_start_up()
        own = [block for block in blocks if block not in self._the_tests]
        if os.getpid() in link.local_gate:  # a global here is paid for by whichever test is first
            near = find_near(own, self._roots()).keys() - find_near(own, shared).keys()
            own = [block for block in own if block.address in near]
        others = sum(block.size for block in blocks) - sum(block.size for block in own)
        return self._places.whole(own, self._account.usage().requested - others - idle_bytes)

    def describe_kept(self) -> None:
        self._places.describe(self._roots())

    def _since_start_up(self) -> list[Block]:
        return [block for block in self._account.blocks() if block.serial > self._last_of_start_up]

    def _take_peak(self, refused: Block | None = None) -> None:
        kind = self._open[-1]
        peak, blocks = self._account.take_peak(), self._account.take_peak_blocks()
        if refused and (asked := self._account.reader()() + refused.size) > peak:
            peak, blocks = asked, [*(b for b in self._account.blocks() if b.site), refused]
        if kind not in self._highest or peak > self._highest[kind][0]:
            self._highest[kind] = peak, blocks
