"""Has the prompts of one `generate` reach the scheduler together, so that each run batches alike.

An engine core in a process of its own steps as soon as it has one. How many share that step, and
so its peak, would then depend on how busy the host is.
"""

from typing import Any

from pytest_memprofile._patching import Function, when_imported, wrapping

_CORE, _CLIENT = "vllm.v1.engine.core", "vllm.v1.engine.core_client"
_SET_PAUSED, _PAUSED, _QUEUED = "memprofile_set_paused", "_memprofile_paused", "_memprofile_queued"


def install() -> None:
    when_imported(_CORE, lambda core: setattr(core.EngineCoreProc, _SET_PAUSED, _set_paused))
    for patch in (_has_work, _send, _get_output):
        patch.apply_on_import()


def _set_paused(core: Any, paused: bool) -> None:
    setattr(core, _PAUSED, paused)


@wrapping(_CORE, "EngineCoreProc.has_work")
def _has_work(has_work: Function, core: Any) -> bool:
    return not getattr(core, _PAUSED, False) and has_work(core)


@wrapping(_CLIENT, "SyncMPClient._send_input")
def _send(send: Function, client: Any, kind: Any, message: Any) -> None:
    if kind.name == "ADD" and not client.is_dp:  # replicas wait for each other's steps
        vars(client).setdefault(_QUEUED, []).append(lambda: send(client, kind, message))
    else:
        _send_queued(client)
        send(client, kind, message)


@wrapping(_CLIENT, "SyncMPClient.get_output")
def _get_output(get_output: Function, client: Any) -> Any:
    _send_queued(client)
    return get_output(client)


def _send_queued(client: Any) -> None:
    if queued := vars(client).pop(_QUEUED, None):
        client.call_utility(_SET_PAUSED, True)
        try:
            for send in queued:
                send()
        finally:
            client.call_utility(_SET_PAUSED, False)
