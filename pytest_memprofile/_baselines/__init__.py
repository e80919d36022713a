"""Stored figures: one JSON file per test module, made to be reviewed in a diff."""

from pytest_memprofile._baselines.entries import recordable
from pytest_memprofile._baselines.stale import StaleEntry
from pytest_memprofile._baselines.store import BaselineStore

__all__ = ["BaselineStore", "StaleEntry", "recordable"]
