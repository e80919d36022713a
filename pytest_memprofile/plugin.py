"""pytest's hooks. Every pytest run loads this module, so all else is imported on demand."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_memprofile._session import options

if TYPE_CHECKING:
    from pytest_memprofile._session.fixture import Memprofile


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    flags = early_config.known_args_namespace
    gated = options.is_gated(early_config, flags)
    if gated or options.ALIAS in args:
        _session().prepare_if_possible(early_config, flags)
    yield
    if options.ALIAS in args and not options.claim_alias(parser) and not gated:
        _session().undo_prepare(early_config)  # the flag was someone else's


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", options.MARKER)
    if options.is_gated(config, config.option):
        _session().start(config)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix != ".serve":
        return None
    from pytest_memprofile._session.deployments import DeploymentsFile

    return DeploymentsFile.from_parent(parent, path=file_path)


@pytest.fixture
def memprofile(request: pytest.FixtureRequest) -> Iterator[Memprofile]:
    """Start LLM instances, or watch a module, under the memory gate."""
    with _gate(request).fixture(request) as fixture:
        yield fixture


@pytest.fixture(scope="module")
def memprofile_module(request: pytest.FixtureRequest) -> Iterator[Memprofile]:
    """Like `memprofile`, for instances that the tests of a module share."""
    with _gate(request).fixture(request) as fixture:
        yield fixture


def _gate(request: pytest.FixtureRequest) -> Any:
    gate = request.config.pluginmanager.get_plugin(options.GATE)
    if gate is None:
        pytest.skip("it uses the memprofile fixture; run pytest with --memprofile")
    return gate


def _session() -> Any:
    from pytest_memprofile._session import start

    return start
