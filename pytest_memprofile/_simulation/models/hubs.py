"""Reads model ids from --memprofile-models, and keeps a dry run from downloading weights."""

import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest import mock

from pytest_memprofile._devices.spec import is_dry_run
from pytest_memprofile._errors import NoWeights
from pytest_memprofile._patching import wrapping
from pytest_memprofile._simulation.models.folder import WEIGHTS, completed, is_weights

MODELS_VARIABLE = "MEMPROFILE_MODELS"

_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_DEFAULT_REVISIONS = (None, "main", "master")  # of Hugging Face, and of ModelScope
_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token")
_RANDOM_FILLS = ("normal_", "trunc_normal_", "uniform_", "kaiming_uniform_", "xavier_uniform_")

Download = Callable[..., Any]

# For callers that ask for a model's folder without passing its revision on.
revision_asked_for: ContextVar[str | None] = ContextVar("revision", default=None)


def install() -> None:
    downloads = (_hub_snapshot, _hub_file, _modelscope_snapshot, _transformers_files)
    for patch in (*downloads, _modelscope_file, _modelscope_as_hub, _transformers_model):
        patch.apply_on_import()


def local_folder(model: object, revision: str | None = None) -> str | None:
    """Where --memprofile-models has this id at this revision, if it does."""
    models = os.environ.get(MODELS_VARIABLE)
    if not (models and isinstance(model, str) and _MODEL_ID.fullmatch(model)):
        return None
    revision = revision or revision_asked_for.get()
    folder = Path(models, model if revision in _DEFAULT_REVISIONS else f"{model}@{revision}")
    if not folder.is_dir():
        return None
    return str(completed(folder) if is_dry_run() and (folder / "config.json").exists() else folder)


def _snapshot(download: Download, ignore: str, args: Any, kwargs: dict[str, Any]) -> Any:
    model = args[0] if args else kwargs.get("repo_id") or kwargs.get("model_id")
    if not _is_model(kwargs):
        return download(*args, **kwargs)
    if folder := local_folder(model, kwargs.get("revision") or next(iter(args[1:]), None)):
        return folder
    if is_dry_run():
        given = kwargs.get(ignore) or []
        kwargs[ignore] = [*([given] if isinstance(given, str) else given), *WEIGHTS]
    return download(*args, **kwargs)


@wrapping("huggingface_hub._snapshot_download", "snapshot_download")
def _hub_snapshot(download: Download, *args: Any, **kwargs: Any) -> Any:
    return _snapshot(download, "ignore_patterns", args, kwargs)


@wrapping("modelscope.hub.snapshot_download", "snapshot_download")
def _modelscope_snapshot(download: Download, *args: Any, **kwargs: Any) -> Any:
    # It has two names for this, and reads only one of them.
    ignore = "ignore_file_pattern" if kwargs.get("ignore_file_pattern") else "ignore_patterns"
    return _snapshot(download, ignore, args, kwargs)


@wrapping("huggingface_hub.file_download", "hf_hub_download")
def _hub_file(download: Download, repo_id: str, filename: str, **options: Any) -> Any:
    name = str(Path(options.get("subfolder") or "", filename))
    local = _is_model(options) and _file(repo_id, name, options.get("revision"))
    return local or download(repo_id, filename, **options)


@wrapping("modelscope.hub.file_download", "model_file_download")
def _modelscope_file(
    download: Download, model_id: str, file_path: str, *args: Any, **options: Any
) -> Any:
    local = _file(model_id, file_path, args[0] if args else options.get("revision"))
    return local or download(model_id, file_path, *args, **options)


@wrapping("modelscope.utils.hf_util.patcher", "_patch_hub")
def _modelscope_as_hub(patch_hub: Download) -> None:
    """It replaces the Hugging Face download, with one that logs in before it does anything."""
    import huggingface_hub.file_download

    patch_hub()
    guarded = _hub_file.replace(huggingface_hub.file_download.hf_hub_download)
    huggingface_hub.hf_hub_download = huggingface_hub.file_download.hf_hub_download = guarded


def _is_model(options: dict[str, Any]) -> bool:
    """A data set may have a model's id."""
    return options.get("repo_type") in (None, "model")


def _file(model: str, name: str, revision: str | None) -> str | None:
    """The local copy, or None for a file that may be downloaded."""
    if (folder := local_folder(model, revision)) and Path(folder, name).is_file():
        return str(Path(folder, name))
    if is_dry_run() and is_weights(Path(name).name):
        raise NoWeights(f"a dry run downloads no weights, and {model}'s {name} was asked for")
    return None


@wrapping("transformers.utils.hub", "cached_files")
def _transformers_files(find: Download, path_or_repo_id: Any, *args: Any, **kwargs: Any) -> Any:
    local = _is_model(kwargs) and local_folder(path_or_repo_id, kwargs.get("revision"))
    return find(local or path_or_repo_id, *args, **kwargs)


@wrapping("transformers.modeling_utils", "PreTrainedModel.from_pretrained")
def _transformers_model(
    load: Download, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    """Builds from its config a model whose weights are not at hand, such as a test's reference."""
    name = pretrained_model_name_or_path
    if name is None or not is_dry_run() or _has_weights(name, options.get("revision")):
        return load(cls, name, *args, **options)
    from transformers import initialization

    if options.get("config") is None:
        where = {key: options[key] for key in _HUB_OPTIONS if key in options}
        options["config"] = cls.config_class.from_pretrained(name, **where)
    # Filling them would take the host as much memory as the weights.
    unfilled = dict.fromkeys(_RANDOM_FILLS, lambda tensor, *_, **__: tensor)
    with mock.patch.dict(initialization.TORCH_INIT_FUNCTIONS, unfilled):
        return load(cls, None, *args, **options, state_dict={})


def _has_weights(model: Any, revision: str | None) -> bool:
    folder = Path(local_folder(model, revision) or model)
    return folder.is_file() or any(is_weights(file.name) for file in folder.rglob("*"))
