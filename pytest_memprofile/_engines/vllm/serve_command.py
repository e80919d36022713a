"""Reads a `vllm serve` command with vLLM's own parser, and finds its model."""

import argparse
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.models.folder import read_config

# These say where the ranks run. One process stands for them all.
_PLACEMENT = (
    *("nnodes", "node_rank", "master_addr", "distributed_executor_backend", "device_ids"),
    *("data_parallel_size_local", "data_parallel_rank", "data_parallel_start_rank"),
    *("data_parallel_address", "data_parallel_backend", "data_parallel_hybrid_lb"),
    *("data_parallel_external_lb", "data_parallel_multi_port_external_lb"),
)


def require_model(model: str) -> None:
    """Needs no vLLM, so that a mistyped folder is named at once."""
    folder = Path(model)
    if folder.is_dir():
        read_config(folder)
    elif folder.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise MemprofileError(f"{model} is not a folder; give a model's folder or its hub id")


def parse(command: Sequence[str]) -> argparse.Namespace:
    for flag, value in itertools.pairwise(command):
        if flag == "--config":
            _require_flags_in(Path(value))
    top, serve = _parsers()
    try:
        arguments: argparse.Namespace = top.parse_args(["serve", *command])
    except MemprofileError:
        raise
    except Exception as error:  # vLLM rewrites the words first, and raises anything at bad ones
        _refuse(str(error))
    if getattr(arguments, "config", None):  # the flag is gone if its file was read
        raise MemprofileError("vLLM ignores --config=FILE; write --config FILE, with a space")
    if not (arguments.model_tag or _names_model(arguments, serve)):
        raise MemprofileError("name a model: its hub id, or a folder with config.json")
    arguments.model = arguments.model_tag or arguments.model
    require_model(arguments.model)
    for name in _PLACEMENT:
        if hasattr(arguments, name):
            setattr(arguments, name, serve.get_default(name))
    return arguments


def _require_flags_in(file: Path) -> None:
    """vLLM's own errors for such a file name neither the file nor the fault."""
    try:
        flags = msgspec.yaml.decode(file.read_text(encoding="utf-8"), type=dict[str, Any] | None)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        fault = str(error).replace('in "<unicode string>", ', "at ")
        raise MemprofileError(f"--config {file} is not a YAML file of flags: {fault}") from None
    if flags is None:
        raise MemprofileError(f'--config {file} is empty; write lines like "max-model-len: 4096"')


def _names_model(arguments: argparse.Namespace, serve: Any) -> bool:
    """The parser's default is a model too, and only identity tells it from one that was given."""
    return arguments.model is not serve.get_default("model")


@functools.cache
def _parsers() -> tuple[Any, Any]:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    top = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(top.add_subparsers())
    top.error = serve.error = _refuse
    return top, serve


def _refuse(message: str) -> NoReturn:
    raise MemprofileError(f"{message}; `vllm serve --help=all` lists the engine's flags")
