import contextlib
import importlib
import sys
import weakref
from importlib.machinery import ModuleSpec

import pytest

from pytest_memprofile._virtual.ascend.imports import after_import, provide, refuse_import


@pytest.fixture
def write(pytester, monkeypatch):
    """Writes a module named `watched`. pytester puts sys.modules back afterwards."""
    others = [finder for finder in sys.meta_path if type(finder).__name__ != "_Watcher"]
    monkeypatch.setattr(sys, "meta_path", others)
    pytester.syspathinsert()
    return lambda source: pytester.makepyfile(watched=source)


def test_an_action_waits_for_the_import_and_runs_once(write):
    write("value = 1")
    seen = []
    after_import("watched", lambda module: seen.append(module.value))
    assert importlib.util.find_spec("watched")
    assert not seen
    module = importlib.import_module("watched")
    importlib.import_module("watched")
    assert seen == [1]
    assert type(module.__spec__) is ModuleSpec


def test_an_action_on_an_imported_module_runs_now(write):
    write("value = 1")
    module, seen = importlib.import_module("watched"), []
    after_import("watched", seen.append)
    assert seen == [module]


def test_an_action_waits_for_an_import_that_is_under_way(write):
    write("""
        from pytest_memprofile._virtual.ascend.imports import after_import
        seen = []
        after_import(__name__, lambda module: seen.append(module.value))
        value = 1
    """)
    assert importlib.import_module("watched").seen == [1]


def test_a_failed_import_keeps_its_own_error(write):
    write("raise KeyError('its own')")
    after_import("watched", lambda module: pytest.fail("acted on a broken module"))
    with pytest.raises(KeyError, match="its own"):
        importlib.import_module("watched")


def test_a_refused_module_does_not_run(write):
    write("raise KeyError")
    refuse_import("watched", ImportError("refused"))
    with pytest.raises(ImportError, match="refused"):
        importlib.import_module("watched")


def test_a_refusal_keeps_nothing_of_the_importers_alive(write):
    def try_import(tensor):
        with contextlib.suppress(ImportError):
            importlib.import_module("watched")

    refuse_import("watched", ImportError("refused"))
    tensor = set()
    alive = weakref.ref(tensor)
    try_import(tensor)
    del tensor
    assert alive() is None


def test_a_provided_module_brings_its_parents(write):
    provide("watched.inner.leaf", value=1)
    assert importlib.import_module("watched").inner.leaf.value == 1
    assert importlib.util.find_spec("watched.inner")
