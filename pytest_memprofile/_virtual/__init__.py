"""The virtual device, as vLLM sees it. vLLM loads this package; the rest of the plugin does not."""

import os

# Any process that imports vLLM loads this module, so it must stay cheap and inert.
_DEVICE_VARIABLE = "MEMPROFILE_DEVICE_SPEC"


def platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if not os.environ.get(_DEVICE_VARIABLE):
        return None
    from pytest_memprofile._virtual.activation import activate

    return activate()
