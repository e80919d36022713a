"""A close look at one layer of a stack that is growing."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from pytest_memprofile._data.profile import Retained
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._probe.holders import running_locals
from pytest_memprofile._probe.interception import around_forward
from pytest_memprofile._probe.retention import explain_blocks, find_near
from pytest_memprofile._probe.stacks import compiles_its_inside
from pytest_memprofile._probe.tensors import address_of, first_tensor
from pytest_memprofile._probe.tracing import Tracing


class LayerInspection:
    """Notes what one layer allocates, to see later which of it has stayed."""

    def __init__(self, account: Account, tracing: Tracing) -> None:
        self._account, self._tracing = account, tracing
        self._before: set[Block] | None = None
        self._left: set[Block] = set()
        self._spans: list[tuple[int, int, str]] = []
        self.layers_since = 0
        self.saw_rise = False

    def after_layer(self, *, rose: bool) -> None:
        """Only some layers may keep anything, so it goes on until one has."""
        if self.saw_rise:
            self.layers_since += 1
        elif rose:
            self.saw_rise = True
            self.end()
        elif self._before is None:
            self.begin()

    def run(
        self, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        parts = () if compiles_its_inside(layer) else layer.named_children()
        undo = [
            around_forward(part, partial(self._span, name))
            for name, part in parts
            if not compiles_its_inside(part)
        ]
        self.begin()
        try:
            return forward(*args, **kwargs)
        finally:
            self.end()
            for take_off in undo:
                take_off()

    def begin(self) -> None:
        self._before = set(self._account.blocks())
        self._tracing.want(self, 1)

    def end(self) -> None:
        if self._before is not None:
            self._left |= set(self._account.blocks()) - self._before
            self._before = None
            self._tracing.want(self, None)

    def kept(
        self, models: Mapping[str, nn.Module], args: Any, kwargs: Any, output: Any
    ) -> tuple[Retained, ...]:
        self.end()
        staying = self._left.intersection(self._account.blocks())
        addresses: set[int] = set()
        if self.layers_since < 2:  # its output is still on its way through the stack
            passing = [t for t in map(first_tensor, (args, kwargs, output)) if t is not None]
            addresses = set(map(address_of, passing))
            others = {block for block in staying if block.address not in addresses}
            staying = others or (staying if self.saw_rise else others)
        if not staying:
            return ()
        # A part of the model reads better by its path than as some method's `self`.
        parts = {id(part) for model in models.values() for part in model.modules()}
        variables = {name: v for name, v in running_locals().items() if id(v) not in parts}
        if all(block.address in addresses for block in staying):
            # Its output is kept, perhaps through a view, by more than the code that passes it on.
            holders = {n: v for n, v in variables.items() if not issubclass(type(v), Tensor)}
            if len(find_near(staying, {**models, **holders})) == len(staying):
                return explain_blocks(staying, {**models, **holders}, self._part_of)
        roots = {**models, "the layer's output": output, **variables}
        return explain_blocks(staying, {**roots, "the layer's input": args}, self._part_of)

    def _span(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start = self._account.serial()
        result = forward(*args, **kwargs)
        self._spans.append((start, self._account.serial(), name))
        return result

    def _part_of(self, block: Block) -> str | None:
        return next((name for start, end, name in self._spans if start < block.serial <= end), None)
