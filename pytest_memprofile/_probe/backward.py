"""Charges an instance for a backward pass through its results."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from pytest_memprofile._data.profile import BACKWARD
from pytest_memprofile._patching import wrapping
from pytest_memprofile._probe.layers import running
from pytest_memprofile._probe.tensors import tensors_in

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

Work = Callable[[Callable[[], Any]], Any]  # runs a function as the instance's work

_OWNER = "memprofile"


def claim_backward(result: object, work: Work) -> None:
    """`work` is a bound method, whose object is not kept alive."""
    for tensor in tensors_in(result):
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata[_OWNER] = weakref.WeakMethod(work)
            _run_backward.apply()


@wrapping("torch.autograd", "_engine_run_backward")
def _run_backward(original: Callable[..., Any], /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    def run() -> Any:
        return original(outputs, *args, **kwargs)

    run.__name__ = BACKWARD
    work = _nearest_owner(outputs) if running.log is None else None
    return work(run) if work else run()


def _nearest_owner(outputs: Iterable[Any]) -> Work | None:
    nodes = deque(getattr(output, "grad_fn", None) for output in outputs)
    seen = set(nodes)
    while nodes:
        if (node := nodes.popleft()) is None:
            continue
        if reference := node.metadata.get(_OWNER):
            work: Work | None = reference()
            return work
        parents = {parent: None for parent, _ in node.next_functions if parent not in seen}
        seen.update(parents)
        nodes.extend(parents)
    return None
