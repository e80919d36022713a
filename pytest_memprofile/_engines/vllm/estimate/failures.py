"""Says what stopped a start-up: a lack of memory, or something that a dry run cannot do."""

import re
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.models.folder import read_config
from pytest_memprofile._simulation.models.tokenizer import has_tokenizer
from pytest_memprofile._simulation.refusals import (
    missing_for_lack_of_cann,
    missing_for_lack_of_nvcc,
)

# By the function of vLLM's that does it. A later step may run inside an earlier one.
STEPS = {
    "init_device": "starting the device",
    "load_model": "loading the model",
    "determine_available_memory": "making the profile run",
    "initialize_from_config": "allocating the KV cache",
    "compile_or_warm_up_model": "warming up",
    "capture_model": "capturing graphs",
}
_IN_ENGINE = re.compile(r"(?<!/_engines)/vllm\w*/")


def step_of(error: BaseException) -> str | None:
    return next((step for name, step in reversed(STEPS.items()) if came_from(error, name)), None)


def came_from(error: BaseException, function: str) -> bool:
    return any(frame.name == function for cause in _chain(error) for frame in _frames(cause))


def is_out_of_memory(error: BaseException) -> bool:
    return any("out of memory" in str(cause).lower() for cause in _chain(error))


def lacks_kv_cache(error: BaseException) -> bool:
    """vLLM's own refusals of a cache that is too small, for a request or for its Mamba states."""
    said = str(error)
    return isinstance(error, ValueError) and "gpu_memory_utilization" in said and "cache" in said


def first_sentences(error: BaseException) -> str:
    """Less the advice, which the suggestions replace."""
    return re.split(r"\s+(?:Based on|Try increasing|Please lower)", str(error))[0].rstrip(".")


def explain(error: BaseException, model: str, verbose: bool = False) -> str:
    from pytest_memprofile._meters.sites import describe_line  # imports torch

    for cause in _chain(error):
        if isinstance(cause, MemprofileError):
            return str(cause)
    said, folder = "".join(traceback.format_exception(error)), Path(model)
    lacking = missing_for_lack_of_cann(said) or missing_for_lack_of_nvcc(said)
    if known := lacking or _missing_part(error, folder):
        return known
    step = step_of(error)
    if came_from(error, "create_engine_config") or came_from(error, "from_cli_args"):
        return f"vLLM does not accept {model} with these flags: {_describe(error)}"
    frames = [frame for frame in _frames(error) if _IN_ENGINE.search(frame.filename)]
    last = (frames or _frames(error))[-1]
    return (
        f"a dry run of {model} stopped while {step or 'starting'}: "
        f"{describe_line(last.filename, last.lineno or 0, last.name)} raised {_describe(error)}"
        + "\n--verbose shows vLLM's log and the traceback."
        * (not verbose)
    )


def _missing_part(error: BaseException, folder: Path) -> str | None:
    said = str(error)
    if "trust_remote_code=True" in said and "custom code" in said:
        return f"{folder} needs its own code to be run; if you trust it, pass --trust-remote-code"
    if "quant_model_description.json" in said:
        return (
            f"{folder} has no quant_model_description.json, which says which layers are "
            "quantised; copy it from the checkpoint"
        )
    if "DeepEP kernels not found" in said:
        return (
            "a dry run cannot model DeepEP, whose buffers are outside torch; leave "
            "--all2all-backend out, and allow for them on top"
        )
    if "init_device_properties_triton" in said:
        return "vllm-ascend reached a Triton kernel, and a 310P runs none; try --dtype float16"
    if not folder.is_dir():
        return None
    lacks_code = "auto_map" in read_config(folder) and not any(folder.glob("*.py"))
    in_processor = any("processing" in f.filename for c in _chain(error) for f in _frames(c))
    if lacks_code and (in_processor or "model type" in said):
        return (
            f"{folder} names remote code that it does not hold; copy the model's .py and "
            "processor files there and pass --trust-remote-code, or give its hub id"
        )
    if in_processor and not has_tokenizer(folder):
        return (
            f"the model's processor needs its tokenizer, and {folder} has none; add its tokenizer "
            "and processor files, or give its hub id. For text alone, pass --language-model-only"
        )
    return None


def _describe(error: BaseException) -> str:
    if callable(details := getattr(error, "errors", None)):  # pydantic's, which quotes every input
        problems = (" ".join([*map(str, item["loc"]), item["msg"]]) for item in details())
        return "; ".join(problems).replace("Value error, ", "")
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {textwrap.shorten(first_paragraph, 600)}"


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
