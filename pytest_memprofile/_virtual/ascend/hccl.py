"""A process-group backend named hccl, carried by gloo."""

from typing import Any

import torch


class ProcessGroupHCCL:
    class Options:
        def __init__(self) -> None:
            self.hccl_config: dict[str, object] = {}


def install() -> None:
    distributed: Any = torch.distributed
    distributed.Backend.register_backend("hccl", distributed.ProcessGroupGloo, devices=["cpu"])
    distributed.is_hccl_available = lambda: True
