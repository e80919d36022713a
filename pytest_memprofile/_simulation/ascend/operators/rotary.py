"""Rotary embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor


def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    return _rotate(input, r1, r2, rotary_mode)


def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> list[Tensor]:
    return [x.copy_(_rotate(x, cos, sin, rotary_mode)) for x in (query, key)]


def _npu_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    angles = cos_sin_cache[positions]
    for x in (query, key):
        x.copy_(_rotate_heads(x, angles, head_size, "half" if is_neox_style else "interleave"))


def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str = "half",
    cache_mode: str = "default",
) -> list[Tensor]:
    angles = cos_sin_cache[positions]
    if mrope_section and any(mrope_section):
        angles = _merge_axes(angles, mrope_section, interleaved=cache_mode == "interleave")
    return [_rotate_heads(x, angles, head_size, rotary_mode) for x in (query, key)]


def _merge_axes(angles: Tensor, sections: Sequence[int], interleaved: bool = False) -> Tensor:
    """Take each frequency from one of the axes (time, height, width) that `angles` has first."""
    if interleaved:
        frequency = torch.arange(sum(sections))
        axis = frequency % len(sections)
        axis[frequency // len(sections) >= torch.tensor(sections)[axis]] = 0
    else:
        axis = torch.repeat_interleave(torch.tensor(sections))
    return angles.gather(0, axis.repeat(2).expand(1, *angles.shape[1:]))[0]


def _rotate_heads(x: Tensor, angles: Tensor, head_size: int, mode: str) -> Tensor:
    """Rotate the start of each head. `angles` has a row a token: its cosines, then its sines."""
    cos, sin = (
        torch.cat((half, half), -1) if mode == "half" else half.repeat_interleave(2, -1)
        for half in angles[:, None].chunk(2, -1)
    )
    heads, width = x.reshape(len(x), -1, head_size), angles.shape[-1]
    rotated = _rotate(heads[..., :width], cos, sin, mode)
    return torch.cat((rotated, heads[..., width:]), -1).reshape(x.shape)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    x = x.float()
    if mode == "half":
        first, second = x.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    elif mode in ("interleave", "interleaved"):
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        raise NotImplementedError(f"rotary_mode={mode!r}")
    return x * cos + turned * sin
