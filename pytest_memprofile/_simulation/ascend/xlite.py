"""A stand-in, in a dry run, for xlite's compiled half, which runs a whole model in one call.

It holds the tensors that vllm-ascend hands it. xlite takes one pool for all its activations as it
loads, so the engine charges itself for that, and leaving it out only makes the KV cache larger.
"""

from types import SimpleNamespace
from typing import Any

from pytest_memprofile._patching import provide_module
from pytest_memprofile._simulation.refusals import add_note

_ATTENTIONS = ("MHA", "MLA", "DSA", "CxA", "Hybrid", "HybridGdn", "HybridKda")
_SCORINGS = ("Softmax", "Sigmoid", "Sqrtsoftplus")


def provide_package() -> None:
    choices = [*(f"Attn{n}" for n in _ATTENTIONS), *(f"ScoringFunc{n}" for n in _SCORINGS)]
    provide_module("xlite")
    provide_module(
        "xlite._C",
        Model=_Model,
        ModelConfig=_ModelConfig,
        Runtime=_Runtime,
        **dict.fromkeys(("AttnMeta", "AttnMetaV2"), SimpleNamespace),
        **{name: name for name in choices},
    )


def _unset(name: str, value: object) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return value


class _HasEveryField(type):
    """vllm-ascend sets only the fields that it finds on the class."""

    def __getattr__(cls, name: str) -> Any:
        return _unset(name, None)


class _ModelConfig(metaclass=_HasEveryField):
    def __getattr__(self, name: str) -> Any:
        return _unset(name, 0)


class _Model(metaclass=_HasEveryField):
    def __getattr__(self, name: str) -> Any:
        return _unset(name, [])

    def init(self, config: _ModelConfig, rank: int) -> None:
        add_note("a stand-in took the place of xlite, whose pool of activations is left out")

    def _no_pool(self, *_: object) -> int:
        return 0

    def forward(
        self,
        rt: Any,
        input: Any,
        attn_meta: Any,
        kv_cache: Any,
        freqs_cis: Any,
        output: Any,
        *_: object,
        **__: object,
    ) -> None:
        output.zero_()

    get_tensor_pool_size = init_tensor_pool_for = _no_pool
    forward_v2 = forward_with_inputs_embeds = forward_with_inputs_embeds_v2 = forward


class _Runtime(SimpleNamespace):
    def init_tensor_pool(self, size: int) -> int:
        return 0
