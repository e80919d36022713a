"""Hides an installed Triton, whose kernels cannot run on the virtual NPU."""

raise ModuleNotFoundError("the virtual NPU has no Triton", name="triton")
