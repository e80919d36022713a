"""The line at which this process first used an accelerator, which opens a context on it."""

import functools
from typing import Any

import torch

from pytest_memprofile._meters.sites import site_of_caller

lines: dict[int, str] = {}  # by the device that was current then


@functools.cache
def watch() -> None:
    for api in filter(None, (torch.cuda, getattr(torch, "npu", None))):
        if not api.is_initialized():
            api._lazy_call(functools.partial(_note, api))


def _note(api: Any) -> None:
    if site := site_of_caller():
        lines[api.current_device()] = site.line
