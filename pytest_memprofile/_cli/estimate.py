"""`memprofile estimate`: whether a model fits a device, from its config alone."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
import traceback
from typing import Any, TextIO

from pytest_memprofile._data.sizes import parse_size
from pytest_memprofile._devices.presets import PRESETS
from pytest_memprofile._devices.spec import MAX_VIRTUAL_DEVICES, DeviceSpec, parse_device
from pytest_memprofile._engines.vllm.estimate.answer import Question, as_json, as_text
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._startup import enter_device


def _fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
    return float(text)


def _count(text: str) -> int:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768."""
    scale = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}.get(text[-1:])
    digits = text[:-1] if scale else text
    if not digits.isdecimal() or not int(digits):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(digits) * (scale or 1)


def _length(text: str) -> int:
    return -1 if text in ("auto", "-1") else _count(text)


def _json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "--gpu-memory-utilization": {"type": _fraction, "metavar": "F"},
    "--max-model-len": {"type": _length, "metavar": "N"},
    "--max-num-batched-tokens": {"type": _count, "metavar": "N"},
    "--max-num-seqs": {"type": _count, "metavar": "N"},
    "--tensor-parallel-size -tp": {"type": _count, "metavar": "N"},
    "--enable-expert-parallel": _SWITCH,
    "--dtype": {},
    "--enforce-eager": _SWITCH,
    "--quantization -q": {"metavar": "METHOD"},
    "--kv-cache-dtype": {"metavar": "DTYPE"},
    "--block-size": {"type": _count, "metavar": "N"},
    "--limit-mm-per-prompt": {"type": _json_object, "metavar": "JSON"},
    "--mm-processor-kwargs": {"type": _json_object, "metavar": "JSON"},
    "--hf-overrides": {"type": _json_object, "metavar": "JSON"},
    "--revision": {},
    "--trust-remote-code": _SWITCH,
    # Accepted so that the dry run can refuse them by name.
    "--pipeline-parallel-size -pp": {"type": _count, "help": argparse.SUPPRESS},
    "--data-parallel-size -dp": {"type": _count, "help": argparse.SUPPRESS},
}


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "estimate",
        help="say whether a model fits a device, from its config alone",
        description="Take vLLM through its start-up on shapes alone. Needs no accelerator and "
        "downloads no weights. Exits with 1 if the model does not fit.",
    )
    parser.add_argument("model", metavar="MODEL", help="a hub id, or a folder with config.json")
    parser.add_argument(
        "--device", required=True, metavar="D", help=f"a size, or one of {', '.join(PRESETS)}"
    )
    parser.add_argument("--device-memory", metavar="SIZE", help="in place of the preset's")
    parser.add_argument("--json", action="store_true", help="print only JSON to stdout")
    parser.add_argument(
        "--offline", action="store_true", help="use vllm.LLM's batch defaults, not vllm serve's"
    )
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log on stderr")
    group = parser.add_argument_group("vLLM's own flags")
    names = [group.add_argument(*flags.split(), **how).dest for flags, how in _ENGINE_FLAGS.items()]
    parser.set_defaults(run=run, engine_flags=names)


def run(args: argparse.Namespace) -> int:
    from pytest_memprofile._engines.vllm.estimate.engine import estimate

    given = {
        name: value for name in args.engine_flags if (value := getattr(args, name)) is not None
    }
    question = Question(args.model, _device(args), given, args.offline)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO" if args.verbose else "ERROR")
    with _take_stdout() as stdout:
        try:
            answer = estimate(question, enter_device)
        except MemprofileError as error:
            if args.verbose and error.__cause__:
                traceback.print_exception(error.__cause__)
            raise
        print(as_json(answer) if args.json else as_text(answer), file=stdout)
    return 0 if answer.fits else 1


def _device(args: argparse.Namespace) -> DeviceSpec:
    spec = parse_device(f"virtual:{args.device.removeprefix('virtual:')}", dry_run=True)
    total = spec.total_bytes if args.device_memory is None else parse_size(args.device_memory)
    if not 0 < total < 2**44:
        raise MemprofileError(f"a device cannot hold {total} bytes; give a size like 60.96GiB")
    count = min(args.tensor_parallel_size or 1, MAX_VIRTUAL_DEVICES)
    return dataclasses.replace(spec, total_bytes=total, count=count)


def _take_stdout() -> TextIO:
    """From here on all else prints to stderr: vLLM's libraries write to the descriptor itself,
    some as the process exits."""
    sys.stdout.flush()
    ours = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    return ours
