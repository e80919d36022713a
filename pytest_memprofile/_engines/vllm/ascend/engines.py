"""Adapts an engine's settings and its workers' dummy passes to the virtual NPU."""

from typing import Any

from pytest_memprofile._devices.spec import active_spec
from pytest_memprofile._engines.vllm.weightless import load_no_weights
from pytest_memprofile._patching import wrapping
from pytest_memprofile._simulation.ascend.library import Function


def install() -> None:
    _configure.apply_on_import()


@wrapping("vllm_ascend.platform", "NPUPlatform.check_and_update_config")
def _configure(update: Function, platform: type, vllm_config: Any) -> None:
    update(platform, vllm_config)
    if active_spec().dry_run and vllm_config.model_config is not None:
        load_no_weights(vllm_config)
