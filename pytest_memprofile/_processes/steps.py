"""Generators and coroutines that run another's steps through a function of ours.

They are real ones, so `inspect` and asyncio take them for what they stand for.
"""

import contextlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

Step = Callable[..., Any]  # calls the method of that name: step("send", value)


class Steps(Coroutine[Any, Any, Any]):
    """What `yield from`, `await` and a task can all drive."""

    def __init__(self, step: Step, inner: object = None) -> None:
        self._step, self._inner = step, inner

    def send(self, value: Any) -> Any:
        return self._step("send", value)

    def throw(self, *error: Any) -> Any:
        return self._step("throw", *error)

    def close(self) -> None:
        self._step("close")

    def __next__(self) -> Any:
        return self.send(None)

    def __iter__(self) -> Any:
        return self

    __await__ = __iter__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # a task's repr and stack read cr_code and cr_frame

    def __del__(self) -> None:
        # What was never awaited has been warned of once, as the coroutine that stood for it.
        inner = self._inner
        if inspect.iscoroutine(inner) and inspect.getcoroutinestate(inner) == inspect.CORO_CREATED:
            inner.close()


def steps_of(coroutine: Any, run: Callable[..., Any]) -> Steps:
    """Each step is made by `run(function, *args)`."""
    return Steps(lambda name, *args: run(getattr(coroutine, name), *args), coroutine)


def generator(step: Step) -> Generator[Any, Any, Any]:
    return (yield from Steps(step))


async def async_generator(step: Callable[..., Awaitable[Any]]) -> AsyncGenerator[Any, Any]:
    pending = step("asend", None)
    with contextlib.suppress(StopAsyncIteration):
        while True:
            items = [await pending]  # popped, so that only the consumer keeps the item alive
            try:
                sent = yield items.pop()
            except GeneratorExit:
                await step("aclose")
                raise
            except BaseException as error:
                pending = step("athrow", error)
            else:
                pending = step("asend", sent)
