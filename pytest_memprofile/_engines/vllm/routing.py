"""Chooses each token's experts in a dry run, where the choice sizes a rank's buffers."""

import contextlib
from collections.abc import Iterator
from typing import Any

has_chosen = False  # else this process's buffers are the same whatever the routing
_is_skewed = False


def experts_for(shape: Any, ranks: int, experts_of_a_rank: int) -> Any:
    """For so many tokens, by so many choices of each. It is on the host."""
    import torch

    global has_chosen
    has_chosen = True
    if _is_skewed:  # a token cannot choose one expert twice
        return torch.arange(shape[-1], device="cpu").expand(shape)
    turn = torch.arange(shape.numel(), device="cpu").view(shape)
    return turn % ranks * experts_of_a_rank + turn // ranks % experts_of_a_rank


@contextlib.contextmanager
def skewed(is_skewed: bool) -> Iterator[None]:
    """Every token of every rank chooses the first rank's experts, as far as they go."""
    global _is_skewed
    _is_skewed = is_skewed
    try:
        yield
    finally:
        _is_skewed = False
