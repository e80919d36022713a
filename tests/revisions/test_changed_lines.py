"""The changed lines that no gated engine ran."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from pytest_memprofile._cli.inputs import join
from pytest_memprofile._data.report import ChangedLines, LineGap, Report
from pytest_memprofile._line_log import marks
from pytest_memprofile._reports import read_report, render, write_report
from pytest_memprofile._reports.terminal import summary_lines
from pytest_memprofile._revisions.changed_files import changed_file
from pytest_memprofile._revisions.lines_run import Seen, changed_lines
from tests.project import ROOT
from tests.reports.samples import encoder, record, report
from tests.revisions.conftest import DEVICE, TESTS, model

LANGUAGE = '''\
"""Words."""
from __future__ import annotations
import dataclasses, enum, functools, typing

class Colour(enum.Enum):
    """Hues."""
    RED = enum.auto()

@dataclasses.dataclass
class Point:
    x: int
    y: Missing = 2

class Pair(typing.NamedTuple):
    left: int

@functools.cache
def kind(value):
    """Kinds."""
    match value:
        case 0:
            return "none"
        case 1:  # idle
            return "one"  # idle

def counting():
    try:
        yield 1
    except KeyError:  # idle
        pass  # idle
    yield 2  # idle

def making():
    def made():
        return "made"
    return made

def forked():
    return 1

def spawned():
    return 2

def compiled(x):
    y = x + 1
    if y.dim() > 5:
        y = y - 1  # idle
    for _ in range(2):
        y = inlined(y)
    return y

def inlined(x):
    return x * 2

def for_numba(x):
    return x + 7  # idle

def broken(x):
    x = x + 1
    print(end="")
    return x + 1
'''
USING = """\
import dataclasses, json, os, pickle, subprocess, sys
import cloudpickle
from pytest_memprofile import _import_log as import_log
from pytest_memprofile._line_log import marks

import_log.start()
import language as m

assert "torch" not in sys.modules
assert (m.__doc__, m.Colour.__doc__, m.kind.__doc__) == ("Words.", "Hues.", "Kinds.")
assert list(m.Colour) == [m.Colour.RED] and dataclasses.astuple(m.Point(1)) == (1, 2)
assert (m.Pair(1), m.kind(0), next(m.counting())) == ((1,), "none", 1)
assert m.kind.__wrapped__.__code__.co_firstlineno == 17
assert pickle.loads(pickle.dumps(m.forked)) is m.forked
made = m.making()
outside = "import pickle, sys; assert pickle.load(sys.stdin.buffer)() == made"
outside = [sys.executable, "-c", outside.replace("made", repr(made()))]
subprocess.run(outside, input=cloudpickle.dumps(made), check=True)

if not (pid := os.fork()):
    os._exit(m.forked())
os.waitpid(pid, 0)
killed = "import language, os; language.spawned(); os.kill(os.getpid(), 9)"
joining = "from pytest_memprofile import _startup; _startup.join_run(); "
subprocess.run([sys.executable, "-c", joining + killed])

import numba, torch

assert numba.njit(m.for_numba)(1) == 8
graphs = []
def backend(graph, inputs):
    graphs.append([node.name for node in graph.graph.nodes if node.op == "call_function"])
    return graph
whole = torch.compile(m.compiled, backend=backend, fullgraph=True)
assert whole(torch.ones(1)) == whole(torch.ones(1)) == 8
assert torch.compile(m.broken, backend=backend)(torch.ones(1)) == 3
assert list(map(len, graphs)) == [3, 1, 1], graphs

taken, later = marks.take(), marks.take()
print(json.dumps([[line for _, line in each] for each in (taken.ran, taken.traced, later.ran)]))
"""


def lines_with(text, word):
    return {number for number, line in enumerate(text.splitlines(), 1) if word in line}


def test_marked_code_behaves_as_before_and_every_process_is_seen(tmp_path):
    (tmp_path / "language.py").write_text(LANGUAGE)
    watched = changed_file("language.py", b"", LANGUAGE.encode()).lines
    marks.write_table(tmp_path, {str(tmp_path / "language.py"): watched})
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    for variable in (marks.FOLDER_VARIABLE, "MEMPROFILE_IMPORT_LOG"):
        (tmp_path / variable).mkdir()
        env[variable] = str(tmp_path / variable)
    done = subprocess.run(
        [sys.executable, "-c", USING], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    ran, traced, later = map(set, json.loads(done.stdout))
    assert set(watched) - ran == lines_with(LANGUAGE, "# idle")
    assert lines_with(LANGUAGE, "x * 2") | lines_with(LANGUAGE, "x + 7") <= traced
    assert lines_with(LANGUAGE, "RED =") <= later
    assert not lines_with(LANGUAGE, '"none"') & (later | traced)
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("f(1, 2)", '"""Words."""\n\n# why\nf(\n    1,  # one\n    2,\n)', ()),
        ("a = 1\nf(\n 1,\n 2,\n)", "a = 1\nf(\n 1,\n)", (2,)),
        ("def f():\n a", "@cache\ndef f():\n a", (2,)),
        ("a\nb", "if c:\n a\nb", (1, 2)),
        ("", "def f():\n global a\n b: int\n ...\nif TYPE_CHECKING:\n import c", (1, 5)),
    ],
)
def test_only_executable_statements_that_differ_count(old, new, lines):
    assert changed_file("a.py", old.encode(), new.encode()).lines == lines


@pytest.mark.parametrize(
    ("source", "ran", "traced", "cause"),
    [
        ("def f():\n a", (), (), "not_run"),
        ("@triton.jit(debug=True)\ndef f():\n a", (), (), "kernel"),
        ("def f():\n a\ng = torch.jit.script(f)", (), (), "kernel"),
        ("import numba\ndef f():\n a", (), (), "kernel"),
        ("def f():\n a", (), (2,), "compiled"),
        ("def f():\n a", (marks.OLD_GRAPH,), (), "compiled"),
        ("def f():\n a", (marks.LOADED_UNMARKED,), (), "not_watched"),
        ("def f(:", (), (), "not_parsed"),
    ],
)
def test_what_cannot_be_seen_is_not_said_to_be_idle(source, ran, traced, cause):
    file = changed_file("a.py", b"", source.encode())
    at_import = {marks.IMPORTED, *file.lines} - file.in_functions
    seen = {"t": {"a.py": Seen(frozenset(file.lines), at_import.union(ran), frozenset(traced))}}
    found = changed_lines([file], report(record("t", encoder())), {"t": ["a.py"]}, seen)
    assert [gap.cause for gap in found.gaps] == [cause]


def test_every_report_has_the_list_and_the_short_ones_bound_it(tmp_path):
    ranges = tuple((line, line + 1) for line in range(1, 400, 4))
    gaps = tuple(LineGap(f"<b>{number:03}.py", "not_run", 200, ranges) for number in range(100))
    long = Report(changed_lines=ChangedLines(30_000, gaps))
    terminal = "\n".join(text for text, _ in summary_lines(long, width=100, verbose=False))
    markdown, html = render(long, "markdown"), render(long, "html")
    for text in (terminal, markdown, html):
        assert "20,000 of 30,000 changed lines ran in no gated engine" in text
        assert "000.py:1-2, 5-6" in text
        assert ("099.py" in text) == ("397-398" in text) == (text is html)
    assert "<b>0" not in html
    assert join([read_report(write_report(long, "json", str(tmp_path / "r.json")))]) == long


HELPERS = textwrap.dedent("""\
    def used():
        return {}

    def unit_tested():
        return {}
""")
UNIT = """\
def test_unit():
    from engine import helpers

    helpers.used(), helpers.unit_tested()
"""


def compare(clone, *revisions, pytest_arguments=()):
    result = clone.memprofile("compare", *revisions, "--", DEVICE, *pytest_arguments)
    assert result.status == 0
    return result


def commit_base(clone, tests=TESTS):
    files = {
        "engine/model.py": model("from engine import helpers; helpers.used()"),
        "engine/helpers.py": HELPERS.format(1, 1),
        "tests/test_model.py": tests,
        "tests/test_a_unit.py": UNIT,
    }
    return clone.commit("base", files)


@pytest.mark.long
def test_compare_lists_what_no_gated_test_ran(clone):
    base = commit_base(clone)
    changes = {
        "engine/helpers.py": HELPERS.format(2, 2),
        "engine/unused.py": "a = 1\n\n# why\nb = 2\n",
        "csrc/kernel.cpp": "int a;",
        "tests/helper.py": "a = 1",
    }
    clone.write(changes)
    listed = compare(clone, base).out
    assert (
        "3 of 4 changed lines ran in no gated engine; it is not known whether the code in 1 "
        "changed file ran\n"
        "  engine/unused.py:1-4 (no gated test imported the file)\n"
        "  engine/helpers.py:5\n"
        "  csrc/kernel.cpp (not known: not Python)\n"
    ) in listed
    again = compare(clone, base)
    assert (again.out, again.err.count("from the cache")) == (listed, 2)


def test_nothing_is_listed_if_every_line_ran():
    file = changed_file("a.py", b"", b"a = 1")
    seen = {"t": {"a.py": Seen(frozenset([1]), frozenset([marks.IMPORTED, 1]))}}
    found = changed_lines([file], report(record("t", encoder())), {"t": ["a.py"]}, seen)
    assert found == ChangedLines(1)
    assert "1 of 1 changed line ran in a gated" in render(Report(changed_lines=found), "markdown")
    assert "changed line" not in render(Report(changed_lines=ChangedLines(0)), "markdown")


@pytest.mark.slow
def test_the_list_is_right_whatever_the_cache_holds(clone):
    first = commit_base(clone, TESTS.replace("start(Model)", 'start(Model, process="separate")'))
    second = clone.commit("second", {"engine/helpers.py": HELPERS.format(1, 2)})
    clone.commit("third", {"engine/helpers.py": HELPERS.format(2, 2)})
    workers = {"pytest_arguments": ["-n1"]}
    assert "1 of 1 changed line ran in a gated engine\n" in compare(clone, second, **workers).out
    of_another_base = compare(clone, first, **workers).out
    assert "1 of 2 changed lines ran in no gated engine\n  engine/helpers.py:5\n" in of_another_base
    of_a_base = compare(clone, "main", second, **workers).out
    assert "1 of 1 changed line ran in a gated engine\n" in of_a_base

    clone.write({"scripts/unused.py": "a = 2\n"})
    left_out = compare(clone, "main", **workers).out
    assert "left out 2 tests" in left_out
    assert "scripts/unused.py:1 (no gated test imported the file)" in left_out
    assert "2 of 3 changed lines ran in no gated engine" in compare(clone, first, **workers).out
