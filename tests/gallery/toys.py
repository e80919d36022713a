"""A small encoder, and ways for any model's layers to keep memory."""

import torch
from torch import nn

from pytest_memprofile._devices.spec import spec_from_environment

KiB, MiB = 2**10, 2**20

_SPEC = spec_from_environment()
ON_HARDWARE = bool(_SPEC) and not _SPEC.is_virtual
# Where the run's driver wants its tensors. With none, torch's default will do.
ON = _SPEC.backend if _SPEC and _SPEC.backend != "generic" else None


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width, device=ON)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, device=ON),
            nn.GELU(),
            nn.Linear(4 * width, width, device=ON),
        )

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Encoder(nn.Module):
    def __init__(self, width=128, depth=8):
        super().__init__()
        self.width = width
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    @torch.no_grad()
    def encode(self, tokens=128):
        return self(torch.rand(tokens, self.width, device=ON)).mean().item()


def block_of(size):
    return torch.empty(size, dtype=torch.uint8, device=ON)


def after_each(layers, keep):
    """Have each layer call `keep(layer, its first output tensor)` before it returns."""
    for layer in dict.fromkeys(layers):

        def forward(*args, _layer=layer, _forward=layer.forward, **kwargs):
            output = _forward(*args, **kwargs)
            keep(_layer, output[0] if isinstance(output, tuple) else output)
            return output

        layer.forward = forward


def keep_on_module(layer, output):
    layer.last_output = output


def keep_in_cycle(layer, output):
    cycle = [output.clone()]
    cycle.append(cycle)
