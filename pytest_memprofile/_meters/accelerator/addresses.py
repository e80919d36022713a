"""Who owns each live block of one device, worked out from one snapshot to the next."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from pytest_memprofile._data.sizes import MiB, format_size
from pytest_memprofile._meters.accelerator import history
from pytest_memprofile._meters.accelerator.counters import Levels
from pytest_memprofile._meters.accelerator.owners import Owner
from pytest_memprofile._meters.accelerator.segments import Reserved, Segments, Totals
from pytest_memprofile._meters.protocol import Block
from pytest_memprofile._meters.sites import Site

NEGLIGIBLE = MiB  # a doubt about fewer bytes is worth neither a snapshot nor a note

_Listed = dict[str, Any]  # a block, as the snapshot has it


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
        self._waiting: set[int] = set()  # freed, but another stream may still be using them
        self._segments = Segments()
        self._owners: set[Owner | None] = set()  # that held something at the last snapshot

    def blocks_of(self, owner: Owner) -> list[Block]:
        return [block for block in self._active(owner) if block.address not in self._waiting]

    def give_up(self, owner: Owner, addresses: Collection[int]) -> None:
        owned = owner.on[self._index]
        for block in self._active(owner):
            if block.address in addresses:
                self._entries[block.address] = _Entry(None, block)
                owned.now = Levels(*(level - block.size for level in owned.now))

    def waiting_bytes(self, owner: Owner) -> int:
        entries = (self._entries[address] for address in self._waiting)
        return sum(entry.block.size for entry in entries if entry.owner is owner)

    def _active(self, owner: Owner) -> list[Block]:
        return [entry.block for entry in self._entries.values() if entry.owner is owner]

    def update(
        self,
        snapshot: Any,
        serial: int,
        events: list[history.Event],
        ran: Owner | None,
        gap: Gap,
        whole: Levels | None,
        default: Owner | None,
    ) -> int:
        """Give the new blocks to the owner that `ran`, and set each owner's totals from its own.

        Those of a gap go to `default`.

        If it is still running, it may have allocated since `whole` was read, and the next reading
        will count that. So its totals are what the others leave of `whole`.

        Returns how many bytes of others were freed in what was put down to it.
        """
        segments = [segment for segment in snapshot["segments"] if segment["device"] == self._index]
        listed = {
            block["address"]: block
            for segment in segments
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
        foreign_frees = self._note_foreign_frees(before, ran, gap)
        unowned = self._made_in_gap(new, ran, gap) if ran and gap.allocated else set()
        replaced = {} if events or unowned else self._replaced_like_for_like(new, before, ran)
        for block in new:
            owner = default if ran is None or block["address"] in unowned else ran
            self._add(block, serial, owner, replaced.get(block["address"]))
        maker = None if gap.allocated and not gap.after_unlisted else ran
        reserved = self._segments.update(segments, lambda at: self._entries[at].owner, maker)
        self._owners.add(default)
        self._set_totals(listed, reserved, ran, whole)
        if ran and not gap.allocated:
            self._explain_peak(ran, serial, events, before)
            self._note_largest(ran, events)
        elif default and gap.allocated and not gap.after_unlisted:
            self._explain_peak(default, serial, events, before)
        return foreign_frees

    def _replaced_like_for_like(
        self, new: list[_Listed], before: dict[int, _Entry], ran: Owner | None
    ) -> dict[int, Site | None]:
        """An untraced repeat of a call makes anew what the traced one left, at the same lines."""
        gone = [e.block for at, e in before.items() if at not in self._entries and e.owner is ran]
        gone.sort(key=lambda block: block.size)
        new = sorted(new, key=lambda block: block["requested_size"])
        if [block.size for block in gone] != [block["requested_size"] for block in new]:
            return {}
        return {made["address"]: block.site for made, block in zip(new, gone, strict=True)}

    def _add(self, listed: _Listed, serial: int, owner: Owner | None, site: Site | None) -> None:
        address, size = listed["address"], listed["requested_size"]
        traced = owner and owner.trace_from is not None and size >= owner.trace_from
        site = (history.site_of(listed) if traced else None) or site
        self._entries[address] = _Entry(owner, self._block(address, size, serial, site))

    def _block(self, address: int, size: int, serial: int, site: Site | None) -> Block:
        return Block(address, size, self._index, serial, site.line if site else None, site=site)

    def _note_largest(self, ran: Owner, events: list[history.Event]) -> None:
        if ran.trace_from is None:
            return
        largest = ran.on[self._index].largest_blocks
        for event in events:
            is_traced = event["action"] == "alloc" and event["size"] >= ran.trace_from
            if is_traced and (site := history.site_of(event)):
                largest[site] = max(largest.get(site, 0), event["size"])

    def _set_totals(
        self,
        listed: dict[int, _Listed],
        reserved: Reserved,
        ran: Owner | None,
        whole: Levels | None,
    ) -> None:
        requested, allocated, active = Totals(), Totals(), Totals()
        self._waiting = set()
        for address, entry in self._entries.items():
            block = listed[address]
            requested[entry.owner] += entry.block.size
            active[entry.owner] += block["size"]
            if block["state"] == "active_allocated":
                allocated[entry.owner] += block["size"]
            else:
                self._waiting.add(address)
        totals = requested, allocated, reserved.total, active
        for total, of_all in zip(totals, whole or (), strict=False):
            total[ran] += of_all - total.total()
        earlier, self._owners = self._owners, set(reserved.total)
        for owner in filter(None, {ran, *earlier, *self._owners}):
            owned = owner.on[self._index]
            owned.set_levels(Levels(*(total[owner] for total in totals)))
            owned.listed = requested[owner]
            owned.set_pools(reserved.in_pools[owner], reserved.idle_in_pools[owner])

    def _note_foreign_frees(self, before: dict[int, _Entry], ran: Owner | None, gap: Gap) -> int:
        gone = (entry for address, entry in before.items() if address not in self._entries)
        freed = sum(entry.block.size for entry in gone if entry.owner is not ran)
        freed -= gap.allocated - gap.growth
        if ran and freed >= NEGLIGIBLE:
            self._note(
                f"{format_size(freed)} that the instance did not own was freed while it ran, "
                "so its peak may read low by up to that much"
            )
        return max(freed, 0) if ran else 0

    def _made_in_gap(self, new: list[_Listed], ran: Owner, gap: Gap) -> set[int]:
        """Tell a turn's blocks from the next gap's by size, since no snapshot came between."""
        if not gap.after_unlisted:
            return {block["address"] for block in new}
        room = ran.on[self._index].now.requested - sum(b.size for b in self._active(ran))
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
        owned = ran.on[self._index]
        if owned.now.requested + fall < owned.peak_explained:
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
        owned.peak_explained = owned.now.requested + fall
        owned.peak_blocks = earlier + [
            self._block(address, event["size"], serial, history.site_of(event))
            for address, event in last_event.items()
            if event["action"] == "alloc" and event["size"] >= ran.trace_from
        ]
