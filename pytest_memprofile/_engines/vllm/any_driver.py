"""What vLLM needs on either vendor's stand-in driver."""

import functools
import gc
import time
from typing import Any

from pytest_memprofile._backends import cards_of
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.vllm import forking, whole_batches
from pytest_memprofile._engines.vllm.weightless import (
    MULTIMODAL_ON_SHAPES,
    draft_with_own_embedding,
)
from pytest_memprofile._patching import Function, replacing, wrapping

_ANSWER_TOKENS = 16  # vLLM's default for `max_tokens`


def install(spec: DeviceSpec) -> None:
    """Imports nothing: each part waits for the module that it concerns."""
    for_dry_run = (
        (_short_answers, draft_with_own_embedding, *MULTIMODAL_ON_SHAPES) if spec.dry_run else ()
    )
    for patch in (_sleep_while_waiting, *_COMPILING, *for_dry_run):
        patch.apply_on_import()
    whole_batches.install()
    if spec.dry_run:
        forking.install(cards_of(spec))


# Ranks outnumber a runner's cores, and one that spins takes time from one that works.
_sleep_while_waiting = replacing(
    "vllm.distributed.utils", "sched_yield", functools.partial(time.sleep, 0.001)
)


def _collecting_rarely(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A compiler makes millions of lasting objects and no device tensor."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100 * thresholds[0], *thresholds[1:])
    try:
        return function(*args, **kwargs)
    finally:
        gc.set_threshold(*thresholds)


_COMPILING = tuple(
    wrapping(*target)(_collecting_rarely)
    for target in (
        ("vllm.compilation.wrapper", "TorchCompileWithNoGuardsWrapper.aot_compile"),
        ("torch._dynamo.aot_compile", "AOTCompiledFunction.save_compiled_function"),
    )
)


@wrapping("vllm.v1.request", "Request.__init__")
def _short_answers(initialise: Function, request: Any, *args: Any, **kwargs: Any) -> None:
    """A model ends its answer when it likes, and a dry run's would go on to the limit."""
    initialise(request, *args, **kwargs)
    if (sampling := request.sampling_params) is not None and not sampling.ignore_eos:
        request.max_tokens = min(request.max_tokens, max(_ANSWER_TOKENS, sampling.min_tokens))
