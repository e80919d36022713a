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
from pytest_memprofile._processes.contacts import Contact, LocalContact, RemoteContact


class Hub:
    def __init__(self, address: Path) -> None:
        self.on_reading: Callable[[Reading], None] = lambda reading: None
        self._contacts: list[Contact] = []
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
        threading.Thread(target=self._listen, name="memprofile-hub", daemon=True).start()

    def contacts(self, engine_id: str | None = None) -> list[Contact]:
        """Those that measure an instance on a device."""
        return [c for c in self._all() if not c.role and engine_id in (None, c.engine_id)]

    def _all(self) -> list[Contact]:
        self._accept()
        with self._lock:
            return list(self._contacts)

    def tell_all(self, command: Command) -> None:
        for contact in self._all():
            contact.ask(command)

    def collect(
        self, command: Command, wanted: Callable[[Contact], bool] = lambda contact: True
    ) -> list[Reading]:
        """Take these instances' figures. What has ended is forgotten."""
        readings = []
        for contact in filter(wanted, self.contacts()):
            reading = contact.ask(command)
            if reading:
                is_first = reading.profile.rank == 0
                readings.append(
                    self._with_host_processes(reading, command) if is_first else reading
                )
            if reading is None or reading.closed:
                self._forget(contact)
        return readings

    def _with_host_processes(self, reading: Reading, command: Command) -> Reading:
        """An engine's front end and scheduler are judged with its first rank."""
        profile = reading.profile
        for contact in [c for c in self._all() if c.role and c.engine_id == reading.engine_id]:
            other = contact.ask(command)
            if other is None or other.closed or reading.closed:
                self._forget(contact)
            if other is None:
                continue
            profile = replace(profile, errors=(*profile.errors, *other.profile.errors))
            if profile.requests and other.profile.requests:
                processes, name = profile.requests.processes, other.profile.name
                name = f"{name} (pid {other.profile.pid})" if name in processes else name
                processes = {**processes, name: other.profile.requests}
                profile = replace(profile, requests=replace(profile.requests, processes=processes))
        return replace(reading, profile=profile)

    def _forget(self, contact: Contact) -> None:
        with self._lock:
            self._contacts.remove(contact)
        contact.hang_up()

    def close(self) -> None:
        self._closed = True
        link.local_gate.pop(os.getpid(), None)
        if self._outer_gate:
            link.local_gate[os.getpid()] = self._outer_gate
        for contact in self._all():
            contact.hang_up()
        with self._lock:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()

    def _register(self, source: Source) -> link.OnChange:
        contact = LocalContact(source, lambda reading: self.on_reading(reading))
        with self._lock:
            self._contacts.append(contact)
        return contact.changed

    def _listen(self) -> None:
        while self._arrivals.poll() and not self._closed:
            self._accept()

    def _accept(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                contact = RemoteContact(connection, lambda reading: self.on_reading(reading))
                self._contacts.append(contact)
