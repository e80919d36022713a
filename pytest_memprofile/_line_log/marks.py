"""Each process's marks on the watched lines, in a mapped file that outlasts a SIGKILL."""

import builtins
import contextlib
import json
import mmap
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from pytest_memprofile._line_log.instrument import MARKER, instrumented
from pytest_memprofile._patching import Function, when_imported, wrapping

FOLDER_VARIABLE = "MEMPROFILE_LINE_LOG"

# Beside its lines, a file has a slot for each of these.
IMPORTED, LOADED_UNMARKED, OLD_GRAPH = 0, -1, -2

# A slot has a byte for each of these. Only the first is cleared between tests.
_RAN, _LASTING, _TRACED = range(3)
_WIDTH = 3
_TABLE = "lines.json"

Place = tuple[str, int]

_slots: dict[str, dict[int, int]] = {}  # by file and line
_marked: set[str] = set()  # the files that this process has instrumented
_maps: list[mmap.mmap] = []  # the last is in use
_folder = Path()
_imports_under_way = getattr(sys.modules["_frozen_importlib"], "_module_locks", ())


@dataclass(frozen=True)
class Marks:
    ran: set[Place] = field(default_factory=set)
    traced: set[Place] = field(default_factory=set)  # into compiled code, which runs unseen


def line_ran(slot: int) -> None:
    if _maps:
        marks = _maps[-1]
        marks[slot + _RAN] = 1
        if _imports_under_way:  # it serves every later test of this process
            marks[slot + _LASTING] = 1
        if MARKER not in sys._getframe(1).f_globals:
            marks[slot + _TRACED] = 1


# As torch.compiler.assume_constant_result sets it: Dynamo makes the call while it traces, and
# leaves it out of the graph.
line_ran._dynamo_marked_constant = True  # type: ignore[attr-defined]


def write_table(run_folder: Path, lines: Mapping[str, Sequence[int]]) -> None:
    """Name the lines to watch, for processes whose own folder is in `run_folder`."""
    real = {os.path.realpath(file): numbers for file, numbers in lines.items()}
    (run_folder / _TABLE).write_text(json.dumps(real), encoding="utf-8")


def start() -> None:
    """Called again with another folder, it moves there, as xdist's workers do."""
    global _folder
    if not (folder := os.environ.get(FOLDER_VARIABLE)) or Path(folder) == _folder:
        return
    _folder = Path(folder)
    if not _slots:
        try:
            table = json.loads(_folder.with_name(_TABLE).read_bytes())
        except FileNotFoundError:  # this process has outlived the run
            return
        places = [(f, n) for f in table for n in (IMPORTED, LOADED_UNMARKED, OLD_GRAPH, *table[f])]
        for position, (file, line) in enumerate(places):
            _slots.setdefault(file, {})[line] = position * _WIDTH
        setattr(builtins, MARKER, line_ran)  # for code that is given another module's globals
        os.register_at_fork(after_in_child=_map_own_file)
        _note_old_graph.apply_on_import()
        when_imported("numba", _teach_numba)
    _map_own_file()


def code_of(loader: Any) -> CodeType | None:
    """The module's code with markers, if it is watched. No bytecode is read or written."""
    if not _slots or (file := os.path.realpath(loader.path)) not in _slots:
        return None
    # Another loader may rewrite the code itself, and an error is for the real import to raise.
    if type(loader).source_to_code is SourceFileLoader.source_to_code:
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
            code = instrumented(loader.get_data(loader.path), os.fspath(loader.path), _slots[file])
            _marked.add(file)
            _keep(file, IMPORTED)
            return code
    _keep(file, LOADED_UNMARKED)
    return None


def note_loaded(files: Sequence[str]) -> None:
    """A script, or a module that pytest loads by itself, runs without markers."""
    for file in files:
        if file in _slots and file not in _marked:
            _keep(file, LOADED_UNMARKED)


def take() -> Marks:
    """What ran since the last call, and what the living processes ran while importing."""
    marks = Marks()
    places = {slot: (file, line) for file in _slots for line, slot in _slots[file].items()}
    for each in _folder.iterdir():
        has_ended = not Path("/proc", each.name.partition(".")[0]).exists()
        with each.open("r+b", buffering=0) as file:
            data = file.read()
            for position in (position for position, byte in enumerate(data) if byte):
                kind = position % _WIDTH
                (marks.traced if kind == _TRACED else marks.ran).add(places[position - kind])
                if kind == _RAN:
                    os.pwrite(file.fileno(), b"\0", position)
        if has_ended:
            each.unlink()
    return marks


@wrapping("torch.compiler", "load_compiled_function", optional=True)
def _note_old_graph(load: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
    """A graph from before this run stands for lines that were never traced in it."""
    try:
        is_old = os.fstat(file.fileno()).st_mtime < _folder.with_name(_TABLE).stat().st_mtime
    except (AttributeError, OSError, ValueError):
        is_old = True
    loaded = load(file, *args, **kwargs)
    for watched in _slots if is_old else ():
        _keep(watched, OLD_GRAPH)
    return loaded


def _teach_numba(numba: Any) -> None:
    """It compiles bytecode, and would refuse a marked function that another file gives it."""

    def compiled(slot: Any) -> Function:
        if _maps and hasattr(slot, "literal_value"):
            _maps[-1][slot.literal_value + _TRACED] = 1
        return lambda slot: None

    if extending := getattr(numba, "extending", None):  # a test may have put a stub in its place
        extending.overload(line_ran, prefer_literal=True, strict=False)(compiled)


def _keep(file: str, line: int) -> None:
    if _maps:
        _maps[-1][_slots[file][line] + _LASTING] = 1


def _map_own_file() -> None:
    """A fork starts with what its parent has imported."""
    marks = bytearray(_WIDTH * sum(map(len, _slots.values())))
    if _maps:
        marks[_LASTING::_WIDTH] = _maps[-1][_LASTING::_WIDTH]
    # An exec keeps the pid. The folder is gone if this process has outlived the run.
    name = f"{os.getpid()}.{os.urandom(4).hex()}"
    with contextlib.suppress(OSError), (_folder / name).open("x+b", buffering=0) as file:
        file.write(marks)
        _maps.append(mmap.mmap(file.fileno(), len(marks)))
