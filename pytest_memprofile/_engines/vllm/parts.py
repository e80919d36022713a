"""An engine's parts in one process, as places to look for what it keeps."""

import weakref
from collections.abc import Iterator
from typing import Any

from pytest_memprofile._probe.containers import KnownCache

FRONT_END, CORE, WORKER = "front_end", "engine_core", "worker"
_OF_FRONT_END = ("output_processor", "input_processor", "renderer", "logger_manager")


class Parts:
    """Holds them weakly, so that an engine is freed just when it would be without us."""

    def __init__(self) -> None:
        self._parts: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def add(self, name: str, part: Any) -> None:
        self._parts[name] = part
        if name == CORE:
            self._parts["scheduler"] = part.scheduler
        for member in _OF_FRONT_END if name == FRONT_END else ():
            if (value := getattr(part, member, None)) is not None:
                self._parts[f"{name}.{member}"] = value

    def get(self, name: str) -> Any:
        return self._parts.get(name)

    def roots(self) -> dict[str, object]:
        return dict(self._parts)

    def on_host_only(self) -> list[object]:
        """Those whose life nothing else depends on: no process ends when they are freed."""
        return [part for name, part in self._parts.items() if name not in (FRONT_END, CORE, WORKER)]

    def caches(self) -> list[KnownCache]:
        grammars = (
            KnownCache(compiler, limit, native_size=compiler.get_cache_size_bytes)
            for compiler in self.grammar_compilers()
            if (limit := compiler.cache_limit_bytes) > 0
        )
        return [*self._processor_caches(), *self._recycled(), *self._encoder_cache(), *grammars]

    def grammar_compilers(self) -> list[Any]:
        """xgrammar's, each with a cache. Before 0.35 an engine has one backend at most."""
        manager = _at(self.get(CORE), "structured_output_manager")
        backends = getattr(manager, "backends", None) or {"": getattr(manager, "backend", None)}
        held = (
            value for backend in backends.values() if backend for value in vars(backend).values()
        )
        return list({id(v): v for v in held if hasattr(v, "get_cache_size_bytes")}.values())

    def _processor_caches(self) -> Iterator[KnownCache]:
        sender = _at(self.get(f"{FRONT_END}.renderer"), "mm_processor_cache._cache")
        for cache in (sender, _at(self.get(CORE), "mm_receiver_cache._cache")):
            if limit := getattr(cache, "maxsize", None):
                yield KnownCache(cache, int(limit))

    def _recycled(self) -> Iterator[KnownCache]:
        if (pool := _at(self.get("scheduler"), "kv_cache_manager.block_pool")) is not None:
            yield KnownCache(pool)
        # A worker hears that a batch has finished only with the next one.
        worker = self.get(WORKER)
        for path in ("model_runner.requests", "model_runner.encoder_cache.mm_features"):
            batch = _at(worker, path)
            if (
                type(batch) is dict
                and len(batch) <= worker.vllm_config.scheduler_config.max_num_seqs
            ):
                yield KnownCache(batch)

    def _encoder_cache(self) -> Iterator[KnownCache]:
        """Encoder outputs stay until their room is needed. Its size is in tokens."""
        worker = self.get(WORKER)
        cache = _at(worker, "model_runner.encoder_cache")
        outputs = getattr(cache, "encoder_outputs", cache)
        if type(outputs) is not dict or not outputs:
            return
        tokens = _at(self.get("scheduler"), "encoder_cache_manager.cache_size")
        tokens = tokens or worker.vllm_config.scheduler_config.encoder_cache_size
        output = next(iter(outputs.values()))
        if getattr(output, "ndim", 0) > 1:
            yield KnownCache(outputs, tokens * output.shape[-1] * output.itemsize, on_device=True)


def _at(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = getattr(value, name, None)
    return value
