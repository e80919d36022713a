"""Compiling the native meter, mostly with stand-in compilers that take no time."""

import ctypes
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest

from pytest_memprofile import _compiler
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native import build
from pytest_memprofile._meters.native import library as native
from tests.devices.stand_in_drivers import install_program

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

WRITE_OUTPUT = 'for last; do :; done; printf first > "$last"; sleep 0.1; printf half >> "$last"'


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMPROFILE_CACHE_DIR", str(tmp_path / "the cache 缓存"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "the cache 缓存"


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    def install(script):
        program = install_program(tmp_path, "cxx", f"echo >> {tmp_path}/runs\n{script}")
        monkeypatch.setenv("CXX", str(program))
        return tmp_path / "runs"

    return install


def build_and_read(_):
    return build.built_library().read_text()


def load(_):
    return hasattr(ctypes.PyDLL(build.built_library()), "mp_attach")


def in_parallel(function):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        return pool.map(function, range(4), chunksize=1)


def test_processes_that_start_together_compile_once(compiler, cache):
    runs = compiler(WRITE_OUTPUT)
    assert in_parallel(build_and_read) == ["firsthalf"] * 4
    assert runs.read_text() == "\n"
    assert cache.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_real_first_compile_in_parallel():
    assert in_parallel(load) == [True] * 4


def test_a_cached_library_needs_no_compiler_until_torch_changes(compiler, monkeypatch):
    compiler(WRITE_OUTPUT)
    library = build.built_library()
    monkeypatch.setenv("CXX", "absent")
    assert build.built_library() == library
    monkeypatch.setattr(build.torch, "__version__", "99")
    with pytest.raises(MemprofileError, match="CXX names 'absent', which was not found"):
        build.built_library()


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MemprofileError, match="none was found; install one"):
        build.built_library()


def test_a_compiler_command_with_an_open_quote(monkeypatch):
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(MemprofileError, match="cannot read CXX"):
        build.built_library()


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (f"{WRITE_OUTPUT}; echo no such header >&2; exit 1", "no such header"),
        ("exit 0", "it exited with status 0"),
        ("exec sleep 60", "it had not finished"),
    ],
)
def test_a_failing_compiler_leaves_nothing_behind(compiler, cache, monkeypatch, script, said):
    monkeypatch.setattr(_compiler, "_COMPILE_SECONDS", 0.2 if "exec" in script else 60)
    compiler(script)
    with pytest.raises(MemprofileError, match=f"(?s)did not compile.*{said}"):
        build.built_library()
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


def make_read_only(monkeypatch, folder):
    """Permissions would not stop root, which CI containers run as."""
    real_open = Path.open

    def refuse(path, mode="r", *args, **kwargs):
        if "w" in mode and folder in path.parents:
            raise OSError(30, "Read-only file system")
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", refuse)


def test_a_read_only_cache_gives_way_to_a_private_temporary_folder(compiler, cache, monkeypatch):
    compiler(WRITE_OUTPUT)
    make_read_only(monkeypatch, cache)
    assert build.built_library().parent == cache.parent / f"memprofile-{os.getuid()}"


def test_nowhere_to_write(compiler, tmp_path, monkeypatch):
    compiler(WRITE_OUTPUT)
    make_read_only(monkeypatch, tmp_path)
    with pytest.raises(MemprofileError, match=r"Read-only.*set MEMPROFILE_CACHE_DIR"):
        build.built_library()


def test_a_cache_that_others_can_write_to_is_never_loaded_from(compiler, cache, monkeypatch):
    compiler(WRITE_OUTPUT)
    shared = cache / "pytest-memprofile"
    shared.mkdir(parents=True)
    shared.chmod(0o777)
    monkeypatch.setenv("MEMPROFILE_CACHE_DIR", str(shared))
    with pytest.raises(MemprofileError, match="other users can write"):
        build.built_library()
    monkeypatch.delenv("MEMPROFILE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert shared not in build.built_library().parents


def test_a_damaged_library_says_what_to_delete(compiler):
    compiler(WRITE_OUTPUT)
    with pytest.raises(MemprofileError, match=r"delete .*\.so to rebuild"):
        native.library.__wrapped__()
