"""Stand-ins, in a dry run, for the pools that engines keep KV blocks in: Mooncake's and MemCache.

A dry run's blocks hold no values, so nothing is copied. A pool only remembers its keys, by which
an engine finds a prefix there and takes the path that loads it. It never evicts.
"""

import argparse
import contextlib
import ctypes
import os
import re
import signal
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from pytest_memprofile._data.sizes import parse_size
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._patching import provide_module
from pytest_memprofile._simulation.ascend.library import driver
from pytest_memprofile._simulation.refusals import add_note, refuse

_OK, _NO_SUCH_KEY = 0, -1
_ANY_ADDRESS = 2**40  # in the pool, where only the stand-in's copies would look

_LENT = "ock.mmc.local_service.hbm.size"

Keys = Sequence[str]


def provide_packages() -> None:
    provide_module(
        "mooncake.store",
        MooncakeDistributedStore=_MooncakeStore,
        ReplicateConfig=SimpleNamespace,
        ObjectDataType=SimpleNamespace(TENSOR="tensor"),
    )
    provide_module(
        "memcache_hybrid",
        DistributedObjectStore=_MemCache,
        ReplicateConfig=SimpleNamespace,
        MetaService=SimpleNamespace(main=_memcache_service),
    )


class _Index:
    """The size of each object in a pool, for every process of the run."""

    def __init__(self, address: str) -> None:
        self._file = f"{os.environ['MEMPROFILE_NPU_LEDGER']}.pool-{_port(address)}"

    def add(self, keys: Keys, sizes: Iterable[int]) -> None:
        rows = zip(keys, map(int, sizes), strict=True)
        with self._opened() as index:
            index.executemany("INSERT OR REPLACE INTO objects VALUES (?, ?)", rows)

    def sizes(self, keys: Keys) -> list[int]:
        """0 for a key that is not there."""
        query = "SELECT total(size) FROM objects WHERE key = ?"
        with self._opened() as index:
            return [int(index.execute(query, (key,)).fetchone()[0]) for key in keys]

    def clear(self) -> int:
        with self._opened() as index:
            return int(index.execute("DELETE FROM objects").rowcount)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import sqlite3  # every process of a run imports this module

        with contextlib.closing(sqlite3.connect(self._file, timeout=60)) as index, index:
            index.execute("PRAGMA synchronous = OFF")
            index.execute("CREATE TABLE IF NOT EXISTS objects (key TEXT PRIMARY KEY, size)")
            yield index


class _Client:
    """Objects are written whole, or else begun, filled layer by layer, and finished."""

    _pool: str

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        """The other methods read an object's contents, or are not known."""
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse_call(*_: object, **__: object) -> NoReturn:
            raise refuse(f"the stand-in for {self._pool} has no {name}; run this on an NPU")

        return refuse_call

    def _join(self, address: str) -> None:
        add_note(
            f"a stand-in took the place of {self._pool}, whose buffers on the host are left out"
        )
        self._index = _Index(address)
        self._begun: dict[str, int] = {}

    def batch_is_exist(self, keys: Keys) -> list[int]:
        return [int(size > 0) for size in self._index.sizes(keys)]

    def _put(self, keys: Keys, _: object, sizes: Sequence[Sequence[int]], *__: object) -> list[int]:
        self._index.add(keys, map(sum, sizes))
        return [_OK] * len(keys)

    def _get(self, keys: Keys, *_: object) -> list[int]:
        return [_OK if size else _NO_SUCH_KEY for size in self._index.sizes(keys)]

    def _begin(self, keys: Keys, sizes: Sequence[int], *_: object) -> list[int]:
        self._begun.update(zip(keys, sizes, strict=True))
        return [_OK] * len(keys)

    def _finish(self, keys: Keys) -> list[int]:
        self._index.add(keys, [self._begun.pop(key, 1) for key in keys])
        return [_OK] * len(keys)

    def _succeed(self, *_: object) -> int:
        return _OK

    register_buffer = unregister_buffer = _succeed


class _MooncakeStore(_Client):
    _pool = "Mooncake's store"

    def setup(
        self,
        local_hostname: str = "",
        metadata_server: str = "",
        global_segment_size: int = 0,
        local_buffer_size: int = 0,
        protocol: str = "",
        rdma_devices: str = "",
        master_server_addr: str = "",
        *_: object,
        enable_ssd_offload: bool = False,
        **__: object,
    ) -> int:
        """vllm-ascend reads this signature to learn whether it may offload."""
        self._hostname = local_hostname
        self._join(master_server_addr)
        return _OK

    def get_hostname(self) -> str:
        return self._hostname

    def remove_all(self, force: bool = False) -> int:
        return self._index.clear()

    def _succeed_for_each(self, keys: Keys, *_: object) -> list[int]:
        return [_OK] * len(keys)

    batch_put_from_multi_buffers = _Client._put
    batch_put_session_start, batch_put_session_end = _Client._begin, _Client._finish
    batch_put_from_multi_buffer_ranges = batch_put_session_revoke = _succeed_for_each
    batch_get_into_multi_buffers = batch_get_into_multi_buffer_ranges = _Client._get
    batch_get_session_start = _Client._get
    batch_get_session_end = close = _Client._succeed


@dataclass(frozen=True)
class _KeyInfo:
    _bytes: int

    def size(self) -> int:
        return self._bytes

    def gva_list(self) -> list[int]:
        return [_ANY_ADDRESS] if self._bytes else []


class _MemCache(_Client):
    _pool = "MemCache"

    def __init__(self) -> None:
        self._on_device = ctypes.c_void_p()

    def init(self, device_id: int, init_bm: bool = True) -> int:
        """A client that lends the pool some of its device's memory takes that now."""
        self.close()
        settings = _memcache_settings("MMC_LOCAL_CONFIG_PATH")
        self._join(settings["ock.mmc.meta_service_url"])
        lent = _memcache_size(settings.get(_LENT, "0"))
        if not (init_bm and lent):
            return _OK
        cann, address = driver(), ctypes.byref(self._on_device)
        return int(
            cann.aclrtSetDevice(device_id) or cann.aclrtMalloc(address, ctypes.c_size_t(lent), 0)
        )

    def close(self) -> int:
        held, self._on_device = self._on_device, ctypes.c_void_p()
        return int(driver().aclrtFree(held)) if held else _OK

    def put_from(self, key: str, address: int, size: int, *_: object) -> int:
        return self._put([key], address, [[size]])[0]

    def batch_alloc(self, keys: Keys, sizes: Sequence[int], *_: object) -> list[int]:
        return [_ANY_ADDRESS for _ in self._begin(keys, sizes)]

    def batch_write_finish(self, keys: Keys, results: Sequence[int]) -> list[int]:
        self._finish([key for key, result in zip(keys, results, strict=True) if result == _OK])
        return [_OK] * len(keys)

    def batch_get_key_info(self, keys: Keys) -> list[_KeyInfo]:
        return [_KeyInfo(size) for size in self._index.sizes(keys)]

    batch_put_from_layers = _Client._put
    batch_get_into = batch_get_into_layers = batch_add_lease = _Client._get
    batch_copy = batch_remove_lease = _Client._succeed


def _memcache_settings(variable: str) -> dict[str, str]:
    """Of two lines with one key, the first counts, as it does for vllm-ascend."""
    text = Path(os.environ[variable]).read_text(encoding="utf-8-sig", errors="replace")
    return dict(reversed(re.findall(r"(?m)^\s*([\w.]+)[ \t]*=[ \t]*(\S.*?)\s*$", text)))


def _memcache_size(text: str) -> int:
    try:
        return parse_size(re.sub(r"(?i)([kmgt])b?$", r"\1iB", text))  # all are powers of 1,024
    except MemprofileError:
        file = os.environ["MMC_LOCAL_CONFIG_PATH"]
        raise MemprofileError(
            f"{file}: {_LENT} is {text!r}; write a size alone, as in 2GB"
        ) from None


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])


def _serve(address: str, *others: str) -> None:
    """Starts an empty pool. Whoever starts a service waits for its ports to open."""
    _Index(address).clear()
    with contextlib.ExitStack() as ports:
        for each in (address, *others):
            ports.enter_context(socket.create_server(("127.0.0.1", _port(each))))
        signal.pause()


def _memcache_service() -> None:
    settings = _memcache_settings("MMC_META_CONFIG_PATH")
    _serve(settings["ock.mmc.meta_service_url"], settings["ock.mmc.meta_service.config_store_url"])


def mooncake_master() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", "--rpc_port", default="50051")
    _serve(parser.parse_known_args()[0].port)
