"""Where the probes of a run report: in this process directly, from others over a private socket."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable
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
        self._accept()
        with self._lock:
            contacts = list(self._contacts)
        return [c for c in contacts if engine_id is None or c.engine_id == engine_id]

    def tell_all(self, command: Command) -> None:
        for contact in self.contacts():
            contact.ask(command)

    def collect(
        self, command: Command, wanted: Callable[[Contact], bool] = lambda contact: True
    ) -> list[Reading]:
        """Take these instances' figures. What has ended is forgotten."""
        readings = []
        for contact in filter(wanted, self.contacts()):
            reading = contact.ask(command)
            if reading:
                readings.append(reading)
            if reading is None or reading.closed:
                with self._lock:
                    self._contacts.remove(contact)
                contact.hang_up()
        return readings

    def close(self) -> None:
        self._closed = True
        link.local_gate.pop(os.getpid(), None)
        if self._outer_gate:
            link.local_gate[os.getpid()] = self._outer_gate
        for contact in self.contacts():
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
