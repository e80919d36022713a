import os

# Where torch_npu is installed without CANN, torch could not be imported. A meter imports it itself.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
