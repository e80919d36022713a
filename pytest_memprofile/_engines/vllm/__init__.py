"""All that knows vLLM. Any process that imports vLLM loads this module, so it stays inert."""

import os

_DEVICE_VARIABLE = "MEMPROFILE_DEVICE_SPEC"


def general_plugin() -> None:
    """The `vllm.general_plugins` entry point."""
    if os.environ.get(_DEVICE_VARIABLE):
        from pytest_memprofile._engines.vllm.hooks import hook_workers

        hook_workers()


def platform_plugin() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if not os.environ.get(_DEVICE_VARIABLE):
        return None
    from pytest_memprofile._engines.vllm.platforms import choose_platform

    return choose_platform()
