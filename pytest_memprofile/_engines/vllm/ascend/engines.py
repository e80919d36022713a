"""Adapts an engine's settings and its workers' dummy passes to the virtual NPU."""

import contextlib
import signal
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from pytest_memprofile._engines.vllm import one_rank, releases, routing
from pytest_memprofile._engines.vllm.weightless import load_no_weights
from pytest_memprofile._environment import changed_environment
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._patching import Function, when_imported, wrapping
from pytest_memprofile._simulation.refusals import missing_for_lack_of_cann, refuse

_DUMMY_PASSES = ("determine_available_memory", "compile_or_warm_up_model")
# The self-test has moved between these modules, and from class to class.
_EXPERTS = ("fused_moe", "fused_moe_0_23_0", "shared_experts")
_SELF_TESTS = {"validate_consistency", "_validate_shared_expert_consistency"}


def install(dry_run: bool) -> None:
    for_dry_run = _configure, _forward_pass, _count_tokens, _accept_one, _accept_one_in_v2, _route
    for patch in (_dummy_passes, _connector, *(for_dry_run if dry_run else ())):
        patch.apply_on_import()
    for module in _EXPERTS if dry_run else ():
        when_imported(f"vllm_ascend.ops.fused_moe.{module}", _skip_self_tests)


@wrapping("vllm_ascend.platform", "NPUPlatform.check_and_update_config")
def _configure(update: Function, platform: type, vllm_config: Any) -> None:
    update(platform, vllm_config)
    if vllm_config.model_config is not None:
        load_no_weights(vllm_config)


@wrapping("vllm_ascend.platform", "NPUPlatform.check_and_update_config")
def run_one_rank(update: Function, platform: type, vllm_config: Any) -> None:
    update(platform, vllm_config)
    if vllm_config.model_config is not None and one_rank.stands_for_all(vllm_config):
        one_rank.configure(vllm_config.parallel_config)


@wrapping("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_worker")
def _dummy_passes(init_worker: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Interpreting their kernels would take minutes, and nobody reads the results."""
    if "torch_npu._C" not in sys.modules or not hasattr(sys.modules["torch_npu"], "__file__"):
        raise MemprofileError(
            "this process has a mock in place of torch_npu, such as a conftest's; "
            "move the test out from under that conftest"
        )
    from pytest_memprofile._simulation.ascend.stream import results_unread

    with _naming_what_is_missing():
        init_worker(wrapper, *args, **kwargs)
    for name in _DUMMY_PASSES:
        setattr(wrapper.worker, name, results_unread()(getattr(wrapper.worker, name)))
    for name in ("load_model", *_DUMMY_PASSES):
        setattr(wrapper.worker, name, _keeping_sigterm()(getattr(wrapper.worker, name)))
    for name in (each for each in releases.WORK if hasattr(wrapper.worker, each)):
        setattr(wrapper.worker, name, _naming_what_is_missing()(getattr(wrapper.worker, name)))
        if one_rank.is_alone(wrapper.worker.parallel_config):
            setattr(wrapper.worker, name, _other_ranks_absent()(getattr(wrapper.worker, name)))


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """torch_npu's compiler swallows the signal, so vLLM would wait 5 s and then kill the engine."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _other_ranks_absent() -> Iterator[None]:
    """Any work may bring a group's first collective, and a sleep makes new groups."""
    with one_rank.other_ranks_absent(), changed_environment({"MEMPROFILE_NPU_ONE_RANK": "1"}):
        yield


@contextlib.contextmanager
def _naming_what_is_missing() -> Iterator[None]:
    """vllm-ascend probes for optional parts, so only a miss that stops the worker is refused."""
    try:
        yield
    except Exception as error:
        said = "".join(traceback.format_exception(error))
        if reason := missing_for_lack_of_cann(said):
            raise refuse(reason) from error
        raise


@wrapping(
    "vllm.distributed.kv_transfer.kv_connector.factory", "KVConnectorFactory.get_connector_class"
)
def _connector(find: Function, *args: Any, **kwargs: Any) -> Any:
    """A server imports its KV connector before it has a worker."""
    with _naming_what_is_missing():
        return find(*args, **kwargs)


@wrapping("vllm.forward_context", "override_forward_context")
@contextlib.contextmanager
def _forward_pass(override: Function, *args: Any, **kwargs: Any) -> Iterator[None]:
    """The runner tracks requests outside the model, or a graph could not replay the model."""
    from pytest_memprofile._simulation.ascend.stream import results_unread

    with override(*args, **kwargs), results_unread():
        yield


@wrapping("vllm.v1.worker.gpu.model_runner", "post_update")
def _count_tokens(update: Function, *args: Any, **kwargs: Any) -> None:
    """Even in warm-up, a runner with drafts reads the counts back to tell prefill from decode."""
    from pytest_memprofile._simulation.ascend.stream import results_unread

    with results_unread(False):
        update(*args, **kwargs)


@wrapping("vllm_ascend.sample.rejection_sampler", "rejection_sample", optional=True)
def _accept_one(sample: Function, *args: Any, **kwargs: Any) -> Any:
    """A dry run leaves out the kernels that read logits, and a step with no token never ends."""
    tokens = sample(*args, **kwargs)
    tokens[:, 0].clamp_(min=0)
    return tokens


@wrapping("vllm_ascend.worker.v2.spec_decode.rejection_sampler_utils", "rejection_sample")
def _accept_one_in_v2(sample: Function, *args: Any, **kwargs: Any) -> Any:
    tokens, counts = sample(*args, **kwargs)
    return tokens, counts.clamp_(min=1)


@wrapping("vllm_ascend.ops.fused_moe.token_dispatcher", "TokenDispatcherWithAll2AllV._preprocess")
def _route(count: Function, dispatcher: Any, topk_ids: Any) -> Any:
    """Each rank's share sizes its buffers, and a dry run would send every token to expert 0."""
    from pytest_memprofile._simulation.host_view import on_host

    sizes = dispatcher.ep_size, dispatcher.num_local_experts
    on_host(topk_ids).copy_(routing.experts_for(topk_ids.shape, *sizes))
    return count(dispatcher, topk_ids)


def _skip_self_tests(module: ModuleType) -> None:
    """Shared experts compare two results for ten tokens, and a dry run computes neither."""
    for owner in vars(module).values():
        for name in _SELF_TESTS & vars(owner).keys() if isinstance(owner, type) else ():
            setattr(owner, name, lambda _: None)
