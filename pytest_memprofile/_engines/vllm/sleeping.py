"""Measures a worker's sleep and its weight updates, each as a phase of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pytest_memprofile._data.profile import Sleep
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._engines.vllm.waking import NoRoomToWake
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._probe.retention import explain_blocks

Method = Callable[..., Any]

_POOLS = frozenset(("weights", "kv_cache"))


class Sleeping:
    """Torch's allocator goes on counting what sleeps, so this keeps track of how much does."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.asleep: frozenset[str] = frozenset()
        self._asleep_bytes = self._mapped_when_awake = 0

    def sleep(self, method: Method, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        used = partial(recorder.meter.device_used_bytes, recorder.account.device.index)
        was_awake = not self.asleep
        with recorder.nested_phase("sleep", repeats=was_awake):
            self._note_awake()
            before, own = used(), recorder.account.usage().on_device
            result = method(*args, **kwargs)
            with recorder.measuring("could not measure the sleep"):
                freed = before - used()
                self._note_asleep(_POOLS)
                if was_awake:  # else some of what is due has been given back already
                    level = args[0] if args else kwargs.get("level", 1)
                    self._note_sleep(Sleep(level, freed, left_bytes=max(own - freed, 0)))
        return result

    def discard(self, method: Method, args: Any, kwargs: Any) -> Any:
        with self._recorder.nested_phase("sleep"):
            self._note_awake()
            result = method(*args, **kwargs)
            self._note_asleep(self.asleep | _pools_named(args, kwargs))
        return result

    def wake_up(self, method: Method, args: Any, kwargs: Any) -> Any:
        recorder, pools = self._recorder, _pools_named(args, kwargs)
        with recorder.nested_phase("sleep"):
            try:
                result = method(*args, **kwargs)
            except Exception as error:
                with recorder.measuring("could not measure the wake-up"):
                    self._note_refusal(error, pools)
                recorder.on_change(True)
                raise
            self._note_asleep(self.asleep - pools)
        return result

    def update_weights(self, method: Method, args: Any, kwargs: Any, *, begins: bool) -> Any:
        recorder, cache = self._recorder, None
        if "kv_cache" in self.asleep:
            cache = max((recorder.facts.kv_cache_bytes or 0) - self._asleep_bytes, 0)
        with recorder.nested_phase(
            "weight_update", repeats=begins, asleep_bytes=self._asleep_bytes, kv_cache_bytes=cache
        ):
            return method(*args, **kwargs)

    def _note_refusal(self, error: Exception, pools: frozenset[str]) -> None:
        """Pools are mapped behind torch's back, so the meter does not see one refused."""
        recorder = self._recorder
        if isinstance(error, NoRoomToWake):
            recorder.note_refusal(error.size_bytes, error.free_bytes)
        elif isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            self._note_asleep(self.asleep)  # some of it may have woken
            due, cache = self._asleep_bytes, recorder.facts.kv_cache_bytes or 0
            if "kv_cache" in self.asleep - pools:
                due = max(due - cache, 0)
            elif "weights" in self.asleep - pools:
                due = min(due, cache)
            device = recorder.account.device
            used = recorder.meter.device_used_bytes(device.index)
            recorder.note_refusal(due, device.total_bytes - used)

    def _note_awake(self) -> None:
        if not self.asleep:
            with self._recorder.measuring("could not measure the sleep"):
                self._mapped_when_awake = self._recorder.mapped_bytes()

    def _note_asleep(self, pools: frozenset[str]) -> None:
        recorder, self.asleep, self._asleep_bytes = self._recorder, pools, 0
        if pools:
            with recorder.measuring("could not measure the sleep"):
                # The generic device marks the blocks. A real one only shows them unmapped.
                marked = sum(block.size for block in recorder.account.blocks() if block.asleep)
                unmapped = max(self._mapped_when_awake - recorder.mapped_bytes(), 0)
                self._asleep_bytes = marked or unmapped

    def _note_sleep(self, slept: Sleep) -> None:
        recorder = self._recorder
        worst = recorder.facts.sleep
        left = max(slept.left_bytes or 0, (worst.left_bytes or 0) if worst else 0)
        if worst is None or slept.freed_bytes < worst.freed_bytes or left > (worst.left_bytes or 0):
            blocks = recorder.account.blocks()
            awake = [block for block in blocks if not block.asleep and block.size >= MiB]
            if awake and any(block.asleep for block in blocks):
                slept = replace(slept, kept=explain_blocks(awake, recorder.roots()))
            least = min(slept, worst or slept, key=lambda each: each.freed_bytes)
            recorder.facts.sleep = replace(least, kept=slept.kept, left_bytes=left)


def _pools_named(args: Any, kwargs: Any) -> frozenset[str]:
    tags = args[0] if args else kwargs.get("tags")
    return _POOLS if tags is None else _POOLS.intersection(tags)
