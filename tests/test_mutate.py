"""`make mutate` writes real mutants, draws them fairly, and gives no credit that is not due."""

import ast
import json
import os
import random
import shutil
import subprocess
import sys
import textwrap
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.mutate import drawing, harmless, source, survey
from benchmarks.mutate.__main__ import show_score
from benchmarks.mutate.drawing import Mutant
from benchmarks.mutate.running import Calls, Run, calls_in
from benchmarks.mutate.scoring import Result, Trial, next_group, settle
from benchmarks.mutate.source import Function
from pytest_memprofile._data.places import Change, Line
from pytest_memprofile._data.profile import Device, Profile
from pytest_memprofile._data.report import TestRecord, Verdict
from pytest_memprofile._data.sizes import MiB
from tests.project import ROOT

MODULE = textwrap.dedent('''\
    """A module."""
    from __future__ import annotations
    import functools

    def short(é=1): return é + 1

    def documented():
        """Only this."""

    class Box:
        def fill(self, size):
            self.first = size
            self.second = size * 2
            self.third = self.second + 1
            return self.first, self.second, self.third

        def rebinds(self, size):
            size = size + 1
            return size

        def outer(self):
            @functools.cache
            def inner():
                yield 7
            return list(inner())

    def traced(x):
        return x + 1

    def results():
        return short(), documented.__doc__, Box().fill(2), Box().rebinds(2), Box().outer()
''')
RESULTS = (2, "Only this.", (2, 4, 5), 3, [7])
LINES = {name: node.lineno for name, node, _ in source.definitions(source.parse(MODULE))}


@pytest.mark.slow
def test_mutants_fire_as_often_as_their_kind_says(tmp_path):
    numbers = {line: number for number, line in enumerate(LINES.values())}
    short, fill, traced = (numbers[LINES[name]] for name in ("short", "Box.fill", "traced"))
    kinds = {short: "once", fill: "every", traced: "every"}
    mutants = [{"number": n, "kind": kind, "host_bytes": 512} for n, kind in kinds.items()]
    (counts := tmp_path / "counts").mkdir()
    plan = {"counts": str(counts), "slots": len(numbers), "mutants": mutants}
    (tmp_path / "_mutants.json").write_text(json.dumps(plan))
    shutil.copy(ROOT / "benchmarks/mutate/runtime.py", tmp_path / "_mutants.py")
    (tmp_path / "module.py").write_text(source.mutated("module.py", MODULE, numbers), "utf-8")
    program = f"""if True:
        import module, torch
        compiled = torch.compile(module.traced, backend="aot_eager", fullgraph=True)
        for _ in range(3):
            assert module.results() == {RESULTS} and compiled(torch.ones(())) == 2
        assert len(module._mutants._kept) == 7
    """
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)

    seen = {each.number: (each.count, each.kept_bytes) for each in calls_in(counts)}
    assert [seen[short], seen[fill], seen[traced]] == [(1, 512), (3, 1536), (3, 1536)]
    assert seen[numbers[LINES["Box.outer.inner"]]] == (3, 0)  # as in a survey
    assert numbers[LINES["documented"]] not in seen


def test_a_mutants_lines_are_inside_its_function():
    text = source.mutated("m.py", MODULE, {LINES["Box.rebinds"]: 12})
    node = next(n for name, n, _ in source.definitions(ast.parse(text)) if name == "Box.rebinds")
    expected = [(12, f"m.py:{node.lineno + offset}") for offset in (1, 3)]
    assert list(source.allocating_lines("m.py", text)) == expected


def test_only_kernels_are_left_out():
    text = "@triton.jit(debug=True)\ndef a(): ...\n@njit\ndef b(): ...\n@cache\ndef c(): ..."
    assert list(map(source.is_kernel, ast.parse(text).body)) == [True, True, False]


def test_harmless_edits_change_the_source_and_no_result():
    made = Counter()
    for seed in range(20):
        text, edits = harmless.edited(MODULE, LINES.values(), random.Random(seed))
        exec(text, namespace := {})
        assert namespace["results"]() == RESULTS
        assert text != ast.unparse(ast.parse(MODULE))
        made += edits
    assert made.keys() == {"rename", "move", "split", "reorder"}


def calls(number, on_device=True, count=1, kept=0, phase="forward", pid=1):
    return Calls(number, "EngineCore", pid, phase, on_device, True, count, kept)


def test_the_draw_is_seeded_and_gives_each_mutant_its_own_size():
    pool = {
        Function("m.py", n, "f"): {"dense": [calls(n, on_device=n % 2 == 0, count=1000)]}
        for n in range(200)
    }
    mutants = drawing.draw(pool, 5, 60, temporaries=2)
    assert mutants == drawing.draw(pool, 5, 60, 2) != drawing.draw(pool, 6, 60, 2)
    assert len({mutant.function for mutant in mutants}) == 60
    kinds = {k: [m for m in mutants if m.kind == k] for k in ("once", "every", "temporary")}
    assert [(m.phase, m.uses_device) for m in kinds["temporary"]] == [("forward", True)] * 2
    assert len({mutant.device_bytes for mutant in kinds["once"]}) == len(kinds["once"]) > 10
    for mutant in kinds["every"]:
        size = mutant.device_bytes if mutant.uses_device else mutant.host_bytes
        assert 63 * MiB < 1000 * size < 129 * MiB


def test_functions_of_the_inspecting_process_are_not_drawn():
    names = ("_ModelInfo.from_model_cls", "shared", "own")
    functions = {number: Function("m.py", number, name) for number, name in enumerate(names)}
    seen = (calls(0, pid=2), calls(1, pid=2), calls(1), calls(2))
    pool, left_out = survey.pool({"dense": survey.Ran(functions, seen, 0)})
    assert ({function.name for function in pool}, left_out) == ({"shared", "own"}, 1)


def mutant(number, size=3 * MiB, phase=None, uses_device=True):
    kind, function = "temporary" if phase else "once", Function("vllm/m.py", number, "f")
    return Mutant(number, function, "dense", kind, size, size, uses_device, phase)


def failure(*changes, slack=MiB, check="peak"):
    """Each change is a size, and a line or None."""
    listed = tuple(
        Change("x", "new", size, line and Line("copy/vllm/m.py", line, "f"))
        for size, line in changes
    )
    rise = sum(size for size, _ in changes)
    figures = {"measured_bytes": 900 * MiB + rise, "allowed_bytes": 900 * MiB + slack}
    return Verdict(check=check, instance="e", status="fail", message="", changes=listed, **figures)


def tried(mutants, *verdicts, silent=(), ran=True, alarms=()):
    """Mutant n allocates on line 10 + n."""
    results = {each.number: Result(each) for each in mutants}
    device = Device("910b3", 1, "dry_run")
    profile = Profile(name="e", pid=1, device="npu", device_info=device, engine="vllm")
    record = TestRecord(
        id="t", outcome="failed", body_passed=ran, instances=(profile,), verdicts=verdicts
    )
    fired = (calls(m.number, kept=m.device_bytes) for m in mutants if m.number not in silent)
    lines = {number: [f"vllm/m.py:{10 + number}"] for number in results}
    settle(results, Trial(lines, Run(record, tuple(fired), 0)), 1, alarms)
    return list(results.values())


def outcomes(results):
    return [result.outcome for result in results]


TWO = (mutant(0), mutant(1, 4 * MiB))


def test_a_neighbours_failure_catches_nobody_else():
    named, other = tried(TWO, failure((3 * MiB, 10)))
    assert (named.outcome, other.outcome, other.caught_by) == ("named", None, None)
    assert next_group([named, other]) == [TWO[1]]


def test_a_line_is_not_named_by_a_longer_number():
    assert outcomes(tried(TWO[:1], failure((3 * MiB, 100)))) == ["unnamed"]


def test_being_listed_under_a_tolerance_that_it_would_pass_is_no_catch():
    verdict = failure((3 * MiB, 10), (4 * MiB, 11), slack=3 * MiB, check="kv_floor")
    assert outcomes(tried(TWO, verdict)) == [None, "named"]


def test_a_rise_with_no_line_catches_those_whose_sizes_make_it_up():
    assert outcomes(tried(TWO, failure((7 * MiB, None)))) == ["unnamed", "unnamed"]
    results = tried(TWO, failure((4 * MiB, None)))
    assert outcomes(results) == [None, None]
    assert len(next_group(results)) == 1


def test_mutants_survive_when_nothing_fails_that_passed_without_them():
    warning = replace(failure((3 * MiB, 10)), status="warn")
    assert outcomes(tried(TWO, warning)) == ["survived", "survived"]
    assert outcomes(tried(TWO[:1], failure((MiB, None)), alarms={"peak"})) == ["survived"]


def test_mutants_that_do_not_fire_or_break_the_engine_are_set_apart():
    assert outcomes(tried(TWO, silent=[0])) == ["did not fire", "survived"]
    assert outcomes(tried(TWO[:1], failure((3 * MiB, 10)), ran=False)) == ["broke the engine"]
    assert len(next_group(tried(TWO, ran=False))) == 1


def test_a_temporary_shares_a_run_with_nothing_that_could_hide_it():
    mutants = [
        mutant(0),
        mutant(1, phase="forward"),
        mutant(2, phase="sampler"),
        mutant(3, phase="load"),
        mutant(4, uses_device=False),
        replace(mutant(5, uses_device=False), engine="moe"),
    ]
    assert [each.number for each in next_group(map(Result, mutants))] == [1, 3, 4]


@pytest.mark.parametrize(
    ("unnamed", "survived", "passes"), [(4, 1, True), (5, 1, False), (0, 2, False)]
)
def test_the_score_is_held_to_its_targets(capsys, unnamed, survived, passes):
    ends = ["unnamed"] * unnamed + ["survived"] * survived
    ends += ["named"] * (100 - len(ends)) + ["did not fire"]
    results = [Result(mutant(n), end, calls=[calls(n)]) for n, end in enumerate(ends)]
    assert show_score(results) == passes
    output = capsys.readouterr().out
    assert f"| all | 100 | {100 - survived} " in output
    assert f"Survived: {survived}\n- vllm/m.py:{unnamed} f: keeps once; dense" in output
