"""Reads the meter after every layer, and keeps each stack's worst pass in each phase."""

import threading
import weakref
from asyncio import _get_running_loop, current_task
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pytest_memprofile._data.profile import PhaseName, Retained, Stack
from pytest_memprofile._data.trends import MIN_LAYERS, layer_growth, mean_layer_growth
from pytest_memprofile._meters.protocol import Account
from pytest_memprofile._own_faults import logged
from pytest_memprofile._probe.exclusive_pass import ExclusivePass
from pytest_memprofile._probe.interception import Undo, around_forward
from pytest_memprofile._probe.layer_inspection import LayerInspection
from pytest_memprofile._probe.stacks import Layout, find_stacks
from pytest_memprofile._probe.tensors import first_tensor
from pytest_memprofile._probe.tracing import Tracing

_INSPECTIONS_PER_STACK = 4  # only some layers may keep anything
_INSPECTIONS_PER_PHASE = 32
_MOST_LAYERS_PER_PASS = 4096
_GRAPH = "the compiled graph, for a later use or for its result"

_Caller = tuple[int, int]  # a thread, and its asyncio task


class Running(threading.local):
    """The instance that this thread is running, if its layers are to be measured."""

    log: "LayerLog | None" = None


running = Running()


class LayerLog:
    """An instance's stacks, by phase. It holds no reference to the model."""

    def __init__(self, account: Account, tracing: Tracing, fail: Callable[[str], None]) -> None:
        self.account, self.tracing, self.fail = account, tracing, fail
        self.exclusive = ExclusivePass()
        self.latest: _Caller | None = None  # whose layer ran last
        self.overlapped: set[tuple[PhaseName, str]] = set()
        self.read: Callable[[], int] = int
        self.phase: PhaseName = "init"
        self.base_bytes = 0
        self.compiled: tuple[str, ...] = ()
        self.worst: dict[tuple[PhaseName, str], Stack] = {}
        self.kept: dict[tuple[PhaseName, str], tuple[Retained, ...]] = {}
        self.inspected: list[str] = []  # a path for each inspection in this phase
        self._trackers: weakref.WeakSet[_Tracker] = weakref.WeakSet()
        self._compiled_parts: weakref.WeakKeyDictionary[nn.Module, tuple[_CompiledTracker, str]]
        self._compiled_trackers: list[_CompiledTracker] = []
        self._compiled_parts = weakref.WeakKeyDictionary()
        self._models: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()

    @property
    def models(self) -> dict[str, nn.Module]:
        return dict(self._models)

    def track(self, models: Mapping[str, nn.Module]) -> None:
        self._models.update(models)
        layouts = [each for name, model in models.items() for each in find_stacks(model, name)]
        self.compiled = tuple(layout.path for layout in layouts if layout.compiled)
        for layout in reversed(layouts):  # so that a stack wins over those inside its layers
            if not layout.compiled:
                self._trackers.add(_Tracker(layout, self))
                continue
            self._trackers.add(tracker := _CompiledTracker(layout, self))
            self._compiled_trackers.append(tracker)
            for name, layer in layout.layers.items():
                self._compiled_parts.update(dict.fromkeys(layer.modules(), (tracker, name)))

    def reach(self, part: object, operator: str) -> None:
        """A compiled graph is about to call an operator for this part of one of its layers."""
        if isinstance(part, nn.Module) and (found := self._compiled_parts.get(part)):
            tracker, name = found
            try:
                tracker.reach(name, operator)
            except Exception as error:
                self.fail(logged(f"could not measure the layer {name}", error))

    def untrack(self) -> None:
        for tracker in list(self._trackers):
            tracker.remove()
        self._trackers.clear()
        self._compiled_parts.clear()
        self._compiled_trackers = []

    def begin(self, phase: PhaseName) -> None:
        self.phase, self.read = phase, self.account.reader()
        self.inspected.clear()
        self.exclusive.begin_phase()
        self.overlapped -= {key for key in self.overlapped if key[0] == phase}
        for table in (self.worst, self.kept):
            for key in [key for key in table if key[0] == phase]:
                del table[key]

    def end_passes(self) -> None:
        """Close the passes that stopped short of their last layer."""
        for tracker in list(self._trackers):
            tracker.end_open_passes()

    def end_compiled_passes(self) -> None:
        """Nothing marks the end of such a pass but the end of the call that made it."""
        for tracker in self._compiled_trackers:
            tracker.end_own_pass()

    def may_inspect(self, path: str) -> bool:
        if self.kept.get((self.phase, path)) or len(self.inspected) >= _INSPECTIONS_PER_PHASE:
            return False
        return self.inspected.count(path) < _INSPECTIONS_PER_STACK

    def stacks(self) -> tuple[Stack, ...]:
        return tuple(
            replace(stack, kept=self.kept.get(key, ())) if stack.growth_by_layer else stack
            for key, stack in list(self.worst.items())
        )

    def unseen(self) -> tuple[str, ...]:
        """The compiled stacks whose layers gave no sign of running."""
        seen = {path for _, path in list(self.worst)}
        return tuple(path for path in self.compiled if path not in seen)

    def concurrent(self) -> tuple[str, ...]:
        return tuple(sorted({path for _, path in self.overlapped.copy() - self.worst.keys()}))


@dataclass(slots=True)
class _Pass:
    account_log: LayerLog  # of the instance being charged, which a watch inside it may not be
    may_inspect: bool
    mark: int | None  # None if other threads' layers run beside it
    start: int = 0  # as `net`, before the first layer
    input_bytes: int = 0
    others: int = 0  # what other tasks allocated between its layers
    names: list[str] = field(default_factory=list)
    held: list[int] = field(default_factory=list)
    # Less each layer's input and output, which differ from stage to stage without being kept.
    net: list[int] = field(default_factory=list)
    called: set[int] = field(default_factory=set)
    rises: int = 0
    autograd_layer: nn.Module | None = None
    inspection: LayerInspection | None = None


class _Tracker:
    """One stack. Its layers keep it alive, and nothing else does."""

    def __init__(self, layout: Layout, log: LayerLog) -> None:
        self._path, self._log = layout.path, log
        self._shared = layout.caller is not None
        self._passes: dict[_Caller, _Pass] = {}
        self._in_caller: set[_Caller] = set()
        self._last_net: list[int] = []
        layers = {id(layer): (name, layer) for name, layer in reversed(layout.layers.items())}
        self._length = len(layers)
        self._compiled = layout.compiled
        self._undo: list[Undo] = [
            around_forward(layer, partial(self._layer, name, layer))
            for name, layer in (() if layout.compiled else layers.values())
        ]
        if layout.caller is not None:
            self._undo.append(around_forward(layout.caller, self._caller))

    def remove(self) -> None:
        self.end_open_passes()
        while self._undo:
            self._undo.pop()()

    def end_open_passes(self) -> None:
        for thread in list(self._passes):
            self._end(thread)

    def _caller(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread = _caller()
        self._in_caller.add(thread)
        try:
            output = forward(*args, **kwargs)
            if current := self._passes.get(thread):
                self._conclude(current, args, kwargs, output)
            return output
        finally:
            self._in_caller.discard(thread)
            self._end(thread)

    def _layer(
        self, name: str, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        thread, charged = _caller(), running.log
        if charged is None or (self._shared and thread not in self._in_caller):
            return forward(*args, **kwargs)
        current = self._passes.get(thread)
        if current is not None and not self._shared and id(layer) in current.called:
            self._end(thread)
            current = None
        if current is None:
            if torch._C._current_graph_task_id() != -1:  # a checkpoint's replay, in backward
                return forward(*args, **kwargs)
            mark = charged.exclusive.begin_pass(thread[0], self._path, charged.read)
            may_inspect = mark is not None and self._log.may_inspect(self._path)
            current = self._passes[thread] = _Pass(charged, may_inspect, mark)
            current.input_bytes = _size_of(args or kwargs)
            current.start = charged.read() - current.input_bytes
        elif charged.exclusive.thread is not None:
            charged.exclusive.before_layer(thread[0])
        if charged.latest != thread and current.net:
            current.others = charged.read() - _size_of(args or kwargs) - current.net[-1]
        try:
            if current.may_inspect and current.rises and self._is_suspect(current):
                self._log.inspected.append(self._path)
                inspection = LayerInspection(charged.account, charged.tracing)
                output = inspection.run(layer, forward, args, kwargs)
                current.inspection, current.may_inspect = inspection, False
            else:
                output = forward(*args, **kwargs)
        except Exception as error:
            self._conclude(current, args, kwargs, None)
            self._end(thread, raised=(name, summarise(error)))
            raise
        except BaseException:
            self._end(thread)
            raise
        try:
            self._note(current, layer, args, kwargs, output)
            current.names.append(name)
            if current.inspection:
                rose = current.net[-1] > current.net[-2] or current.autograd_layer is not None
                current.inspection.after_layer(rose=rose)
        except Exception as error:
            charged.fail(logged(f"could not measure the layer {name}", error))
        charged.latest = thread
        finished = len(current.held) == (_MOST_LAYERS_PER_PASS if self._shared else self._length)
        if current.inspection and (finished or current.inspection.layers_since >= 2):
            self._conclude(current, args, kwargs, output)
        if finished:
            self._end(thread)
        return output

    def _note(self, current: _Pass, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        held = current.account_log.read()
        net = held - current.others
        # This runs after every layer, so the usual case makes no call.
        result = output if type(output) is Tensor else first_tensor(output)
        if result is not None:
            given = args[0] if args and type(args[0]) is Tensor else first_tensor(args or kwargs)
            net -= result.numel() * result.itemsize
            if given is not None:
                net -= given.numel() * given.itemsize
            if result.requires_grad and torch.is_grad_enabled():
                current.autograd_layer = layer
        if current.net and net > current.net[-1]:
            current.rises += 1
        current.held.append(held)
        current.net.append(net)
        current.called.add(id(layer))

    def _is_suspect(self, current: _Pass) -> bool:
        # One rise is usual: the caller still holds the first layer's input.
        last_chance = len(current.held) == self._length - 1 == MIN_LAYERS - 1
        return current.rises > 1 or last_chance or current.autograd_layer is not None

    def _conclude(self, current: _Pass, args: Any, kwargs: Any, output: Any) -> None:
        inspection, current.inspection = current.inspection, None
        if inspection is None:
            return
        inspection.end()
        if current.rises > 1 or current.autograd_layer is not None:
            try:
                kept = inspection.kept(self._log.models, args, kwargs, output)
                self._log.kept[self._log.phase, self._path] = kept
            except Exception as error:
                self._log.fail(logged(f"could not look into {self._path}", error))
        current.may_inspect = self._log.may_inspect(self._path)

    def _end(self, thread: _Caller, raised: tuple[str, str] | None = None) -> None:
        ended = self._passes.pop(thread, None)
        if ended is None:
            return
        if ended.inspection:
            ended.inspection.end()
        log, net, autograd_layer = self._log, ended.net, ended.autograd_layer
        if not ended.account_log.exclusive.end_pass(thread[0], self._path, ended.mark):
            if len(net) >= MIN_LAYERS:
                log.overlapped.add((log.phase, self._path))
            return
        # Cut short with autograd on, a single rise is all the evidence there will be.
        cut_short = raised is not None and autograd_layer is not None and len(net) == 2
        if len(net) < MIN_LAYERS and not cut_short:
            return
        worst = log.worst.get((log.phase, self._path))
        previous, self._last_net = self._last_net, net
        if worst and not raised and (ended.rises < 2 or net == previous):
            return
        growth, shape = (max(net[1] - net[0], 0), "steady") if cut_short else layer_growth(net)
        mean = growth if cut_short else mean_layer_growth(net)
        if worst:  # each figure is the highest of any pass, and the evidence is the worst pass's
            before = worst.growth_bytes_per_layer, worst.mean_growth_bytes_per_layer or 0
            is_worse = max(growth, mean) + bool(raised) > max(before)
            growth, mean = max(growth, before[0]), max(mean, before[1])
            if not is_worse:
                log.worst[log.phase, self._path] = replace(
                    worst, growth_bytes_per_layer=growth, mean_growth_bytes_per_layer=mean
                )
                return
        by_layer: dict[str, int] = {}
        steps = [later - earlier for earlier, later in pairwise([ended.start, *net])]
        if steps[1] == ended.input_bytes and steps[1] not in steps[2:]:
            steps[1] = 0  # the caller still holds the first layer's input
        for name, step in zip(ended.names, steps, strict=False):
            if step > 0 and (growth or mean):
                by_layer[name] = max(by_layer.get(name, 0), step)
        parameters = autograd_layer.named_parameters() if autograd_layer is not None else ()
        log.worst[log.phase, self._path] = Stack(
            path=self._path,
            phase=log.phase,
            layers=len(net) if self._shared else self._length,
            growth_bytes_per_layer=growth,
            shape=shape,  # type: ignore[arg-type]
            after_layer_bytes=tuple(held + log.base_bytes for held in ended.held),
            autograd=autograd_layer is not None,
            trainable=tuple(name for name, parameter in parameters if parameter.requires_grad),
            raised_in=raised[0] if raised else None,
            raised=raised[1] if raised else None,
            mean_growth_bytes_per_layer=mean,
            growth_by_layer=by_layer,
            compiled=self._compiled,
        )


class _CompiledTracker(_Tracker):
    """A stack inside a compiled graph, read at the same point of each layer.

    The point is the first operator that the stack calls. Layers of another kind hold other
    tensors at theirs, so they count with the layer before them.
    """

    def __init__(self, layout: Layout, log: LayerLog) -> None:
        super().__init__(layout, log)
        self._operator: str | None = None
        self._last_layer = ""
        self._inspected: LayerInspection | None = None

    def reach(self, name: str, operator: str) -> None:
        self._operator = self._operator or operator
        thread, log = _caller(), self._log
        current = self._passes.get(thread)
        if operator != self._operator or (current and name == self._last_layer):
            return
        if current is None or name in current.names:
            self._end(thread)
            mark = log.exclusive.begin_pass(thread[0], self._path, log.read)
            may_inspect = mark is not None and log.may_inspect(self._path)
            current = self._passes[thread] = _Pass(log, may_inspect, mark, start=log.read())
            self._last_layer = name
        held = log.read()
        current.rises += bool(current.net and held > current.net[-1])
        current.names.append(self._last_layer)  # most of a layer comes after its attention
        current.held.append(held)
        current.net.append(held)
        self._last_layer = name
        self._inspect(current)

    def end_own_pass(self) -> None:
        try:
            self._end(_caller())
        except Exception as error:
            self._log.fail(logged(f"could not measure {self._path}", error))

    def _inspect(self, current: _Pass) -> None:
        if inspection := current.inspection:
            inspection.after_layer(rose=current.net[-1] > current.net[-2])
            if inspection.layers_since >= 2:
                self._conclude(current, (), {}, None)
                self._inspected = inspection
        elif current.may_inspect and current.rises and self._is_suspect(current):
            self._log.inspected.append(self._path)
            current.inspection = LayerInspection(self._log.account, self._log.tracing)
            current.inspection.begin()

    def _end(self, thread: _Caller, raised: tuple[str, str] | None = None) -> None:
        log, ended = self._log, self._passes.get(thread)
        if ended and ended.inspection and ended.inspection.saw_rise:
            self._inspected = ended.inspection
        if inspection := self._inspected:
            # Inside the graph, its holder is the graph. Now it has been given to its real one.
            inside = log.kept.get((log.phase, self._path), ())
            log.kept[log.phase, self._path] = inspection.kept(log.models, (), {}, None) or tuple(
                replace(kept, holder=kept.holder and _GRAPH) for kept in inside
            )
            self._inspected = None
        super()._end(thread, raised)


def _caller() -> _Caller:
    loop = _get_running_loop()
    return threading.get_ident(), id(current_task(loop)) if loop else 0


def _size_of(arguments: object) -> int:
    given = first_tensor(arguments)
    return 0 if given is None else int(given.numel() * given.itemsize)


def summarise(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}".removesuffix(": ")
