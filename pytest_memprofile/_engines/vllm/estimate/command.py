"""Reads a `vllm serve` command with vLLM's own parser, and finds its model."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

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
    top, serve = _parsers()
    try:
        arguments: argparse.Namespace = top.parse_args(["serve", *command])
    except (OSError, ValueError, IndexError) as error:  # from --config, or a flag with no value
        _refuse(str(error))
    if not (arguments.model_tag or _names_model(arguments, serve)):
        raise MemprofileError("name a model: its hub id, or a folder with config.json")
    arguments.model = arguments.model_tag or arguments.model
    require_model(arguments.model)
    for name in _PLACEMENT:
        if hasattr(arguments, name):
            setattr(arguments, name, serve.get_default(name))
    return arguments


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
