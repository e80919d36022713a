"""The versions of the libraries behind a model, and where its code came from."""

import functools
import importlib.metadata
import sys
from collections.abc import Iterable

from torch import nn

_LIBRARIES = {"torch_npu", "transformers", "vllm", "vllm_ascend"}


def library_versions(models: Iterable[nn.Module], also: Iterable[str] = ()) -> dict[str, str]:
    names = {"torch", *also, *(_packages(models) & _LIBRARIES)}
    return {name: version for name in sorted(names) if (version := _version(name))}


def package_folders(models: Iterable[nn.Module], also: Iterable[str] = ()) -> dict[str, str]:
    names = sorted({*_packages(models), *also} - {"torch"})
    paths = {name: list(getattr(sys.modules.get(name), "__path__", ())) for name in names}
    return {name: str(folders[0]) for name, folders in paths.items() if folders}


def _packages(models: Iterable[nn.Module]) -> set[str]:
    # Not all that is imported: that depends on which tests ran before.
    return {type(m).__module__.partition(".")[0] for model in models for m in model.modules()}


@functools.cache
def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
