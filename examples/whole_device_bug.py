"""Carries a bug into a separate instance: vLLM imports a worker extension where the worker runs."""

import pytest

from examples.bugs import size_from_whole_device

size_from_whole_device(pytest.MonkeyPatch())


class Extension:
    pass
