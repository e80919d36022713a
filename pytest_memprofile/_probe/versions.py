"""The versions of the libraries behind a model, to show when they differ from a baseline's."""

import functools
import importlib.metadata
from collections.abc import Iterable

from torch import nn

_LIBRARIES = {"torch_npu", "transformers", "vllm", "vllm_ascend"}


def library_versions(models: Iterable[nn.Module], also: Iterable[str] = ()) -> dict[str, str]:
    # Not all that is imported: that depends on which tests ran before.
    used = {type(m).__module__.partition(".")[0] for model in models for m in model.modules()}
    names = {"torch", *also, *(used & _LIBRARIES)}
    return {name: version for name in sorted(names) if (version := _version(name))}


@functools.cache
def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
