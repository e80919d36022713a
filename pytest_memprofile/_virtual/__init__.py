"""The virtual device, as vLLM sees it. Entry points load this package; the plugin does not."""

import os

# Any process that imports vLLM loads this module, so it must stay cheap and inert.
_DEVICE_VARIABLE = "MEMPROFILE_DEVICE_SPEC"


def prepare() -> None:
    """Put stand-ins where later imports will find them. Does not import torch."""
    if os.environ.get(_DEVICE_VARIABLE):
        from pytest_memprofile._virtual import activation

        activation.prepare()


def platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if not os.environ.get(_DEVICE_VARIABLE):
        return None
    from pytest_memprofile._virtual import activation

    return activation.activate()
