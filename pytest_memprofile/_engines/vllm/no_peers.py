"""A stand-in for a KV connector whose peers are absent. The engine keeps its role."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from pytest_memprofile._patching import replacing


class _NothingToMove(base.KVConnectorMetadata):
    pass


class NoPeers(base.KVConnectorBase_V1, getattr(base, "SupportsHMA", object)):  # type: ignore[misc]
    def get_num_new_matched_tokens(self, *_: Any, **__: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, *_: Any, **__: Any) -> Any:
        return _NothingToMove()

    def request_finished_all_groups(self, *_: Any, **__: Any) -> tuple[bool, None]:
        return False, None

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = _nothing


_no_peers = replacing(
    "vllm.distributed.kv_transfer.kv_connector.factory",
    "KVConnectorFactory.get_connector_class",
    lambda *_, **__: NoPeers,
)


def stand_in_for_connector(kv_transfer_config: Any) -> None:
    _no_peers.apply()
    kv_transfer_config.memprofile_assumption = (
        f"A stand-in with no peers took the place of {kv_transfer_config.kv_connector}, so that "
        "connector's own buffers are left out."
    )
