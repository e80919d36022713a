"""Who owns each live block of one device, worked out from one snapshot to the next."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_memprofile._data.sizes import MiB, format_size
from pytest_memprofile._meters.accelerator import history
from pytest_memprofile._meters.accelerator.holdings import Owner
from pytest_memprofile._meters.accelerator.peaks import Levels
from pytest_memprofile._meters.protocol import Block

NEGLIGIBLE = MiB  # a doubt about fewer bytes is worth neither a snapshot nor a note

_Listed = dict[str, Any]  # a block, as the snapshot has it
_Totals = Counter[Owner | None]


@dataclass(frozen=True)
class _Entry:
    owner: Owner | None
    block: Block


@dataclass
class Gap:
    """What was allocated while no owner was running, and how much the total grew."""

    allocated: int = 0
    growth: int = 0
    after_unlisted: bool = False  # the turn before it made blocks that no snapshot has had


class Addresses:
    def __init__(self, index: int, note: Callable[[str], None]) -> None:
        self._index = index
        self._note = note
        self._entries: dict[int, _Entry] = {}

    def blocks_of(self, owner: Owner) -> list[Block]:
        return [entry.block for entry in self._entries.values() if entry.owner is owner]

    def update(
        self,
        snapshot: Any,
        serial: int,
        events: list[history.Event],
        ran: Owner | None,
        gap: Gap,
        whole: Levels | None,
    ) -> None:
        """Give the new blocks to the owner that `ran`, and set each owner's totals from its own.

        If it is still running, it may have allocated since `whole` was read, and the next reading
        will count that. So its totals are what the others leave of `whole`.
        """
        listed = {
            block["address"]: block
            for segment in snapshot["segments"]
            if segment["device"] == self._index
            for block in segment["blocks"]
            if block["state"] != "inactive"
        }
        reused = {event["addr"] for event in events if event["action"] == "alloc"}
        before = self._entries
        self._entries = {
            address: entry
            for address, entry in before.items()
            if address not in reused
            and listed.get(address, {}).get("requested_size") == entry.block.size
        }
        new = [block for address, block in listed.items() if address not in self._entries]
        self._note_foreign_frees(before, ran, gap)
        unowned = self._made_in_gap(new, ran, gap) if ran and gap.allocated else set()
        for block in new:
            self._add(block, serial, None if block["address"] in unowned else ran)
        requested, allocated = self._add_up(listed)
        if whole:
            requested[ran] += whole.requested - requested.total()
            allocated[ran] += whole.allocated - allocated.total()
        for owner in filter(None, {ran, *(entry.owner for entry in before.values())}):
            holding = owner.on[self._index]
            holding.settle(Levels(requested[owner], allocated[owner], holding.now.reserved))
        if ran and not gap.allocated:
            self._explain_peak(ran, serial, events, before)

    def _add(self, listed: _Listed, serial: int, owner: Owner | None) -> None:
        address, size = listed["address"], listed["requested_size"]
        traced = owner and owner.trace_from is not None and size >= owner.trace_from
        line = history.line_of(listed) if traced else None
        self._entries[address] = _Entry(owner, Block(address, size, self._index, serial, line))

    def _add_up(self, listed: dict[int, _Listed]) -> tuple[_Totals, _Totals]:
        requested, allocated = _Totals(), _Totals()
        for address, entry in self._entries.items():
            # As in the statistics, a block that waits for another stream is requested only.
            requested[entry.owner] += entry.block.size
            if listed[address]["state"] == "active_allocated":
                allocated[entry.owner] += listed[address]["size"]
        return requested, allocated

    def _note_foreign_frees(self, before: dict[int, _Entry], ran: Owner | None, gap: Gap) -> None:
        gone = (entry for address, entry in before.items() if address not in self._entries)
        freed = sum(entry.block.size for entry in gone if entry.owner is not ran)
        freed -= gap.allocated - gap.growth
        if ran and freed >= NEGLIGIBLE:
            self._note(
                f"{format_size(freed)} that the instance did not own was freed while it ran, "
                "so its peak may read low by up to that much"
            )

    def _made_in_gap(self, new: list[_Listed], ran: Owner, gap: Gap) -> set[int]:
        """Tell a turn's blocks from the next gap's by size, since no snapshot came between."""
        if not gap.after_unlisted:
            return {block["address"] for block in new}
        room = ran.on[self._index].now.requested - sum(b.size for b in self.blocks_of(ran))
        made, growth, guessed = gap.allocated, gap.growth, 0
        found = set()
        for block in sorted(new, key=lambda block: -block["requested_size"]):
            size = block["requested_size"]
            guessed += size if size <= min(room, made) else 0
            if size <= made and (size > room or size <= growth):
                found.add(block["address"])
                made, growth = made - size, growth - size
            else:
                room -= size
        if guessed >= NEGLIGIBLE:
            self._note(
                f"{format_size(guessed)} was allocated either by the instance or just after it "
                "ran, and was shared out by size"
            )
        return found

    def _explain_peak(
        self, ran: Owner, serial: int, events: list[history.Event], before: dict[int, _Entry]
    ) -> None:
        foreign = [address for address, entry in before.items() if entry.owner is not ran]
        if ran.trace_from is None or not (peak := history.find_peak(events, foreign)):
            return
        count, fall = peak
        holding = ran.on[self._index]
        if holding.now.requested + fall < holding.peak_explained:
            return
        # An earlier block was alive then if it still is, or if its free comes later.
        freed_later = {event["addr"] for event in events[count:]}
        last_event = {event["addr"]: event for event in events[:count]}
        earlier = [
            entry.block
            for address, entry in before.items()
            if entry.owner is ran and entry.block.line and address not in last_event
            if self._entries.get(address) is entry or address in freed_later
        ]
        holding.peak_explained = holding.now.requested + fall
        holding.peak_blocks = earlier + [
            Block(address, event["size"], self._index, serial, history.line_of(event))
            for address, event in last_event.items()
            if event["action"] == "alloc" and event["size"] >= ran.trace_from
        ]
