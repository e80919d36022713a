"""Each kind of memory regression, beside its healthy twin. `make gallery` scores the checks."""

import os

# Where torch_npu is installed without CANN, torch could not be imported. The gate turns this on.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
