"""`memprofile estimate`: whether a model fits a device, from its config alone."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pytest_memprofile._data.sizes import MiB, parse_size
from pytest_memprofile._devices.presets import PRESETS
from pytest_memprofile._devices.spec import DeviceSpec, parse_device
from pytest_memprofile._engines.vllm.command_lines import split_pasted
from pytest_memprofile._engines.vllm.estimate.answer import Question, as_json, as_text
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line
from pytest_memprofile._startup import enter_device


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "estimate",
        help="say whether a model fits a device, from its config alone",
        usage="%(prog)s MODEL --device D [options] [any flag of vllm serve]",
        description="Take vLLM through its start-up with no accelerator and no weights. MODEL is "
        "a hub id, or a folder with config.json; a whole `vllm serve` command will do too. Exits "
        "with 1 if the model does not fit.",
    )
    parser.add_argument(
        "--device", required=True, metavar="D", help=f"a size, or one of {', '.join(PRESETS)}"
    )
    parser.add_argument("--device-memory", metavar="SIZE", help="in place of the preset's")
    parser.add_argument("--json", action="store_true", help="print only JSON to stdout")
    parser.add_argument(
        "--offline", action="store_true", help="use vllm.LLM's batch defaults, not vllm serve's"
    )
    parser.add_argument(
        "--warm-cache", action="store_true", help="a later start, which finds the model compiled"
    )
    parser.add_argument(
        "--no-suggestions", action="store_true", help="do not look for flags with which it fits"
    )
    parser.add_argument(
        "--no-limits", action="store_true", help="stop after start-up, and send no request"
    )
    parser.add_argument(
        "--request-lengths",
        type=_lengths,
        default=Question.lengths,
        metavar="N,N",
        help="say how many requests of so many tokens fit at once (default: 1024,4096,32768)",
    )
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log on stderr")
    parser.set_defaults(run=run, passed_on=[])


def run(args: argparse.Namespace) -> int:
    from pytest_memprofile._engines.vllm.estimate.engine import estimate

    variables, command = split_pasted(args.passed_on)
    if not command:
        raise MemprofileError("name a model: its hub id, or a folder with config.json")
    question = Question(
        tuple(command),
        _device(args),
        args.offline,
        not args.no_suggestions,
        args.warm_cache,
        not args.no_limits,
        args.request_lengths,
    )
    os.environ.update(variables)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO" if args.verbose else "ERROR")
    os.environ.setdefault("TQDM_DISABLE", "1")
    began = time.monotonic()

    def progress(step: str) -> None:
        print(log_line(f"{time.monotonic() - began:4.0f} s  {step}"), file=stderr, flush=True)

    with _own_streams(args.verbose) as (stdout, stderr):
        answer = estimate(question, enter_device, progress, args.verbose)
        print(as_json(answer) if args.json else as_text(answer), file=stdout)
    return 0 if answer.fits else 1


def _lengths(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[1-9]\d{0,8}(\s*,\s*[1-9]\d{0,8})*\s*", text):
        raise argparse.ArgumentTypeError(f"write whole numbers like 1000,8000, not {text!r}")
    return tuple(sorted({int(number) for number in text.split(",")}))


def _device(args: argparse.Namespace) -> DeviceSpec:
    spec = parse_device(f"virtual:{args.device.lower().removeprefix('virtual:')}", dry_run=True)
    if spec.count > 1:
        raise MemprofileError(
            f"name one device, and add --tensor-parallel-size {spec.count} to use {spec.count}"
        )
    total = spec.total_bytes if args.device_memory is None else parse_size(args.device_memory)
    if not MiB <= total < 2**44:
        raise MemprofileError(
            f"no device has {total} bytes; give a size with its unit, like 60.96GiB, or one of "
            + ", ".join(PRESETS)
        )
    return dataclasses.replace(spec, total_bytes=total)


@contextlib.contextmanager
def _own_streams(verbose: bool) -> Iterator[tuple[TextIO, TextIO]]:
    """vLLM's libraries write to the descriptors themselves, some as the process exits."""
    sys.stdout.flush()
    stdout, stderr = (os.fdopen(os.dup(fd), "w", errors="backslashreplace") for fd in (1, 2))
    with stdout, Path(os.devnull).open("w") as nowhere:
        for descriptor in (1, 2):
            os.dup2((stderr if verbose else nowhere).fileno(), descriptor)
        try:
            yield stdout, stderr
        finally:
            sys.stderr = stderr  # for our own errors
