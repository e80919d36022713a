"""Shares an account's one tracing switch between those who want lines of code named."""

from pytest_memprofile._meters.protocol import Account


class Tracing:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._wanted: dict[int, int] = {}
        self._min_size: int | None = None

    def want(self, asker: object, min_size: int | None) -> None:
        if min_size is None:
            self._wanted.pop(id(asker), None)
        else:
            self._wanted[id(asker)] = min_size
        smallest = min(self._wanted.values(), default=None)
        if smallest != self._min_size:
            self._min_size = smallest
            self._account.trace(smallest)
