"""The probe runs in the process that owns the memory, and says whose each byte is and when."""

import os


def enter_vllm() -> None:
    """The `vllm.general_plugins` entry point. Every vLLM process calls it, gated or not."""
    if os.environ.get("MEMPROFILE_DEVICE_SPEC"):
        from pytest_memprofile._probe.vllm_entry import hook_workers

        hook_workers()
