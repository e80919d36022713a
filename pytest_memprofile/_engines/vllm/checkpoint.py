"""Has a dry run call the model's own `load_weights`, with tensors of its checkpoint's shapes."""

import contextlib
import copy
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pytest_memprofile._data.profile import Loader
from pytest_memprofile._engines.vllm.platforms import platform_of
from pytest_memprofile._engines.vllm.weightless import NOT_LOADED
from pytest_memprofile._patching import Function, wrapping
from pytest_memprofile._probe.layers import summarise
from pytest_memprofile._probe.recorder import Recorder

Shapes = dict[str, tuple[torch.Size, Any]]  # and dtypes

_SMALL = 2**14  # elements; the device computes with these, so they must be usable as scales
_LOADED = 0.99  # of the weights' bytes. Some parameters, such as a cache's scales, are optional

_loading: list[Recorder] = []


class _NoCheckpoint(Exception):
    pass


@contextlib.contextmanager
def loaded_from_shapes(recorder: Recorder) -> Iterator[None]:
    """Put this around a worker's `load_model`."""
    if not recorder.spec.dry_run:
        yield
    elif not platform_of(recorder.spec).runs_weight_loaders:
        recorder.facts.loader = Loader(skipped="the generic device's dry run does not call it")
        yield
    else:
        _loading.append(recorder)
        try:
            with _in_place_of_random_weights.applied():
                yield
        finally:
            _loading.pop()


@wrapping("vllm.model_executor.model_loader.dummy_loader", "DummyModelLoader.load_weights")
def _in_place_of_random_weights(fill: Function, loader: Any, model: Any, model_config: Any) -> None:
    recorder, skipped = _loading[-1], None
    before = recorder.peak_so_far()
    for shapes_of in (_from_headers, _from_config):
        try:
            _load(model, shapes_of(model_config))
            skipped = None
            break
        except _NoCheckpoint as error:
            skipped = skipped or str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            skipped = f"{type(model).__name__} refused the checkpoint's shapes ({summarise(error)})"
    earlier = recorder.facts.loader or Loader()  # a draft model is loaded too
    rise = earlier.rise_bytes + recorder.peak_so_far() - before
    recorder.facts.loader = Loader(rise, earlier.skipped or skipped)
    if skipped:
        setattr(model, NOT_LOADED, True)
        fill(loader, model, model_config)


def _load(model: Any, shapes: Shapes) -> None:
    with _copy_unread.applied():
        loaded = model.load_weights((name, _unread(*each)) for name, each in shapes.items())
    sizes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    missing = [] if loaded is None else [name for name in sizes if name not in loaded]
    if sum(map(sizes.__getitem__, missing)) > (1 - _LOADED) * sum(sizes.values()):
        raise KeyError(f"nothing was loaded into {max(missing, key=sizes.__getitem__)}")


def _unread(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Like a mapped file's, its pages cost nothing until they are written."""
    if shape.numel() < _SMALL:
        return torch.full(shape, int(dtype.is_floating_point), device="cpu").to(dtype)
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


@wrapping("torch", "Tensor.contiguous")
def _copy_unread(contiguous: Function, tensor: torch.Tensor, /, **options: Any) -> Any:
    """Llama 4's loader would write all of a layer's experts on the host, 10 GiB at a time."""
    if options or not tensor.is_cpu or tensor.is_contiguous() or tensor.numel() < _SMALL:
        return contiguous(tensor, **options)
    return _unread(tensor.shape, tensor.dtype)


def _from_headers(model_config: Any) -> Shapes:
    if not any(Path(model_config.model).glob("*.safetensors")):
        raise _NoCheckpoint
    from safetensors.torch import _TYPES
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    headers = get_safetensors_params_metadata(model_config.model)
    return {
        name: (torch.Size(header["shape"]), _TYPES[header["dtype"]])
        for name, header in headers.items()
        if name != "__metadata__"
    }


def _from_config(model_config: Any) -> Shapes:
    """What transformers would save for this config."""
    import transformers

    config, lacking = copy.deepcopy(model_config.hf_config), "there is no safetensors file, and"
    if model_config.quantization:
        raise _NoCheckpoint(
            f"{lacking} a quantised checkpoint's shapes do not follow from a config"
        )
    try:
        from transformers.core_model_loading import revert_weight_conversion

        dtype = config.dtype or model_config.dtype
        with torch.device("meta"):
            model = getattr(transformers, config.architectures[0])._from_config(config, dtype=dtype)
        tied = model.all_tied_weights_keys
        tensors = {name: each for name, each in model.state_dict().items() if name not in tied}
        saved = revert_weight_conversion(model, tensors)
    except Exception as error:
        why = f"{lacking} transformers cannot build the model ({summarise(error)})"
        raise _NoCheckpoint(why) from None
    return {name: (tensor.shape, tensor.dtype) for name, tensor in saved.items()}
