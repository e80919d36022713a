"""Shared tensors and KV pools. test_driver.py runs it under the gate, in a dry run."""

import contextlib
import pickle
import socket
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import torch_npu  # noqa: F401
from torch.multiprocessing.reductions import reduce_tensor

from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._devices.spec import active_spec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.refusals import take_refusals
from tests.project import free_port


def in_child(source, given=b""):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.check_output(command, input=given).decode().splitlines()[-1]


@contextlib.contextmanager
def service(command, *ports):
    process = subprocess.Popen(command)
    try:
        for port in ports:
            while True:
                assert process.poll() is None
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


def test_a_shared_tensor_is_charged_to_its_maker_alone():
    shared = torch.empty(256 * MiB, dtype=torch.uint8, device="npu")
    source = """
        import pickle, sys, torch, torch_npu
        rebuild, arguments = pickle.load(sys.stdin.buffer)
        torch.ones(1, device="npu")
        before = torch.npu.mem_get_info()[0]
        tensor = rebuild(*arguments)
        print(tensor.nbytes, before - torch.npu.mem_get_info()[0], tensor[-4:].tolist())
    """
    assert in_child(source, pickle.dumps(reduce_tensor(shared))) == f"{256 * MiB} 0 [0, 0, 0, 0]"


def test_mooncake_finds_another_processs_keys_until_its_master_restarts():
    from mooncake.store import MooncakeDistributedStore

    port, store = free_port(), MooncakeDistributedStore()
    master, keys = ["mooncake_master", "--port", str(port), "--eviction_ratio", "0.1"], ["a", "b"]
    with service(master, port):
        assert store.setup(master_server_addr=f"127.0.0.1:{port}") == 0
        assert store.batch_put_session_start(["b"], [8], None) == [0]
        source = f"""
            from mooncake.store import MooncakeDistributedStore
            store = MooncakeDistributedStore()
            store.setup(master_server_addr="127.0.0.1:{port}")
            print(store.batch_put_from_multi_buffers(["a"], [[0, 8]], [[8, 8]], None))
        """
        assert in_child(source) == "[0]"
        assert store.batch_is_exist(keys) == [1, 0]
        assert store.batch_get_into_multi_buffers(keys, [[0]] * 2, [[8]] * 2) == [0, -1]
        store.batch_put_session_end(["b"])
        assert store.batch_is_exist(keys) == [1, 1]
    with service(master, port):
        assert store.batch_is_exist(keys) == [0, 0]


@pytest.mark.parametrize(("lent", "taken"), [("0GB", 0), ("200m", 200 * MiB), ("0.5GB", 512 * MiB)])
def test_memcache_holds_what_a_client_lends_it_of_the_device(tmp_path, monkeypatch, lent, taken):
    from memcache_hybrid import DistributedObjectStore

    ports = free_port(), free_port()
    (config := tmp_path / "mmc.conf").write_text(
        f"ock.mmc.meta_service_url = tcp://127.0.0.1:{ports[0]}\n"
        f"ock.mmc.meta_service.config_store_url = tcp://127.0.0.1:{ports[1]}\n"
        f"ock.mmc.local_service.hbm.size = {lent}\n"
        "# ock.mmc.local_service.hbm.size = 1GB\n"
    )
    for kind in ("META", "LOCAL"):
        monkeypatch.setenv(f"MMC_{kind}_CONFIG_PATH", str(config))
    start = "from memcache_hybrid import MetaService; MetaService.main()"
    with service([sys.executable, "-c", start], *ports):
        store, before = DistributedObjectStore(), torch.npu.mem_get_info()[0]
        assert store.init(0) == store.init(0) == 0
        assert before - torch.npu.mem_get_info()[0] == taken
        store.batch_alloc(["written", "failed"], [64, 64], 1, 0)
        store.batch_write_finish(["written", "failed"], [0, -1])
        assert [key.size() for key in store.batch_get_key_info(["written", "failed"])] == [64, 0]
        store.close()
        assert torch.npu.mem_get_info()[0] == before


def test_a_call_that_needs_an_objects_contents_is_refused_by_name():
    from mooncake.store import MooncakeDistributedStore

    with pytest.raises(MemprofileError):
        MooncakeDistributedStore().batch_get_into(["a"], [0], [8])
    assert "Mooncake's store has no batch_get_into" in take_refusals(active_spec())[0]


def test_a_size_that_memcache_cannot_read_is_named_with_its_file(tmp_path, monkeypatch):
    from memcache_hybrid import DistributedObjectStore

    lines = "ock.mmc.meta_service_url = tcp://127.0.0.1:1\nock.mmc.local_service.hbm.size = -1GB"
    (tmp_path / "mmc.conf").write_text(lines)
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(tmp_path / "mmc.conf"))
    with pytest.raises(MemprofileError, match=r"mmc\.conf: \S+hbm\.size is '-1GB'"):
        DistributedObjectStore().init(0)
