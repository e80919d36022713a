"""Turns the gate on. A run that is not gated never imports this."""

import argparse
import contextlib

import pytest

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._session.collection import Collection
from pytest_memprofile._session.controller import Controller
from pytest_memprofile._session.gate import Gate
from pytest_memprofile._session.options import GATE, someone_else_has_alias
from pytest_memprofile._session.run_environment import RunEnvironment
from pytest_memprofile._session.settings import (
    read_device,
    read_models,
    read_settings,
    read_snapshots,
)

_RUN_ENVIRONMENT = pytest.StashKey[RunEnvironment]()


def prepare(config: pytest.Config, flags: argparse.Namespace) -> RunEnvironment:
    """Call before conftests load: vLLM chooses its platform when one of them imports it."""
    if _RUN_ENVIRONMENT not in config.stash:
        spec = read_device(config, flags)
        folders = read_models(config, flags), read_snapshots(config, flags, spec)
        try:
            config.stash[_RUN_ENVIRONMENT] = RunEnvironment(spec, *folders)
        except MemprofileError as error:
            raise pytest.UsageError(f"memprofile: {error}") from None
        except OSError as error:
            raise pytest.UsageError(
                f"memprofile cannot make its temporary folder ({error}); set TMPDIR"
            ) from None
        config.add_cleanup(config.stash[_RUN_ENVIRONMENT].close)
    return config.stash[_RUN_ENVIRONMENT]


def prepare_if_possible(config: pytest.Config, flags: argparse.Namespace) -> None:
    with contextlib.suppress(pytest.UsageError):  # `start` raises it, if the run is gated after all
        prepare(config, flags)


def undo_prepare(config: pytest.Config) -> None:
    if _RUN_ENVIRONMENT in config.stash:
        config.stash[_RUN_ENVIRONMENT].close()
        del config.stash[_RUN_ENVIRONMENT]


def start(config: pytest.Config) -> None:
    settings = read_settings(config, alias_is_taken=someone_else_has_alias(config._parser))
    environment = prepare(config, config.option)
    collection = Collection(config)
    gate = Gate(config, settings, environment, collection)
    config.add_cleanup(gate.close)
    config.pluginmanager.register(gate, GATE)
    config.pluginmanager.register(gate.own_memory, "memprofile-own-memory")
    config.pluginmanager.register(collection, "memprofile-collection")
    if not hasattr(config, "workerinput"):
        controller = Controller(config, settings, environment.spec, collection)
        config.pluginmanager.register(controller, "memprofile-controller")
        config.pluginmanager.register(controller.outcomes, "memprofile-outcomes")
        config.pluginmanager.register(controller.interim, "memprofile-interim-reports")
