"""The values of torch_npu's and vllm-ascend's operators, in plain torch on the CPU.

Each function has its operator's name and parameters. torch_npu has allocated the results already,
so these say nothing about memory.
"""

import inspect

from pytest_memprofile._simulation.ascend.operators import (
    attention,
    fusion_attention,
    gradients,
    layers,
    rotary,
)

PLAIN_TORCH = {
    name: function
    for module in (attention, fusion_attention, gradients, layers, rotary)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if name.lstrip("_").startswith("npu_") or name.endswith(("_backward", "histc"))
}
# They move integers that control flow may read.
NEEDED_IN_DRY_RUN = {name for name in PLAIN_TORCH if "_cast" in name or "scatter_nd" in name}
