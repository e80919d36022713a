"""Where the probes of a run report: in this process directly, from others over a private socket."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_memprofile._data.messages import Command, Reading, Source
from pytest_memprofile._processes import link
from pytest_memprofile._processes.clients import LocalClient, ProbeClient, RemoteClient


class ProbeRegistry:
    def __init__(self, address: Path) -> None:
        self.on_reading: Callable[[Reading], None] = lambda reading: None
        self._clients: list[ProbeClient] = []
        self._lock = threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(address))
        self._listener.listen()
        self._listener.setblocking(False)
        self._arrivals = select.poll()
        self._arrivals.register(self._listener, select.POLLIN)
        self._closed = False
        self._outer_gate = link.local_gate.get(os.getpid())  # of a pytest run that runs this one
        link.local_gate[os.getpid()] = self._register
        threading.Thread(target=self._listen, name="memprofile-registry", daemon=True).start()

    def clients(self, engine_id: str | None = None) -> list[ProbeClient]:
        """Those that measure an instance on a device."""
        return [c for c in self._all() if not c.role and engine_id in (None, c.engine_id)]

    def _all(self) -> list[ProbeClient]:
        self._accept()
        with self._lock:
            return list(self._clients)

    def tell_all(self, command: Command) -> None:
        for client in self._all():
            client.ask(command)

    def collect(
        self, command: Command, wanted: Callable[[ProbeClient], bool] = lambda client: True
    ) -> list[Reading]:
        """Take these instances' figures. What has ended is forgotten."""
        readings = []
        for client in filter(wanted, self.clients()):
            reading = client.ask(command)
            if reading:
                is_first = reading.profile.rank == 0
                readings.append(
                    self._with_host_processes(reading, command) if is_first else reading
                )
            if reading is None or reading.closed:
                self._forget(client)
        return readings

    def _with_host_processes(self, reading: Reading, command: Command) -> Reading:
        """An engine's front end and scheduler are judged with its first rank."""
        profile = reading.profile
        for client in [c for c in self._all() if c.role and c.engine_id == reading.engine_id]:
            other = client.ask(command)
            if other is None or other.closed or reading.closed:
                self._forget(client)
            if other is None:
                continue
            profile = replace(profile, errors=(*profile.errors, *other.profile.errors))
            profile = replace(profile, host={**(profile.host or {}), **(other.profile.host or {})})
            if profile.requests and other.profile.requests:
                processes, name = profile.requests.processes, other.profile.name
                name = f"{name} (pid {other.profile.pid})" if name in processes else name
                processes = {**processes, name: other.profile.requests}
                profile = replace(profile, requests=replace(profile.requests, processes=processes))
        return replace(reading, profile=profile)

    def _forget(self, client: ProbeClient) -> None:
        with self._lock:
            self._clients.remove(client)
        client.disconnect()

    def close(self) -> None:
        self._closed = True
        link.local_gate.pop(os.getpid(), None)
        if self._outer_gate:
            link.local_gate[os.getpid()] = self._outer_gate
        for client in self._all():
            client.disconnect()
        with self._lock:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()

    def _register(self, source: Source) -> link.OnChange:
        client = LocalClient(source, lambda reading: self.on_reading(reading))
        with self._lock:
            self._clients.append(client)
        return client.changed

    def _listen(self) -> None:
        while self._arrivals.poll() and not self._closed:
            self._accept()

    def _accept(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                client = RemoteClient(connection, lambda reading: self.on_reading(reading))
                self._clients.append(client)
