"""Replaces itself with the virtual NPU's stand-in for torch_npu."""

from pytest_memprofile._virtual.ascend.preparation import import_torch_npu

import_torch_npu()
