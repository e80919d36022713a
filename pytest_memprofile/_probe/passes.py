"""Counts each further forward pass of one call as a request, as in `generate`."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from pytest_memprofile._probe.interception import Undo, around_forward
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._probe.stacks import compiles_its_inside

__tracebackhide__ = True  # a failing test shows its own frames and the engine's


def count_further_passes(recorder: Recorder, models: Iterable[nn.Module]) -> Undo:
    latest = threading.local()  # by model, the call in which this thread last ran it

    def forward(key: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (call := recorder.running_call()) and getattr(latest, key, None) is call:
            recorder.count_further_pass()
        setattr(latest, key, call)
        return function(*args, **kwargs)

    undo = contextlib.ExitStack()
    for model in filter(_can_be_wrapped, set(models)):
        undo.callback(around_forward(model, partial(forward, str(id(model)))))
    return undo.close


def _can_be_wrapped(model: nn.Module) -> bool:
    is_compiled_by_vllm = vars(model).get("do_not_compile") is False
    is_scripted = isinstance(model, torch.jit.ScriptModule)
    return not (is_compiled_by_vllm or is_scripted or compiles_its_inside(model))
