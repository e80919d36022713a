"""What every report says, whatever its format: the result, the counts, and what is worst."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Literal, TypeVar

from pytest_memprofile._data.places import Line
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import SKIP, WORST_FIRST, Report, TestRecord, Verdict
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._printable import printable

_Key = TypeVar("_Key", str, tuple[str, str])

# A verdict's status, or "expected" for one that fails a test marked xfail.
Level = Literal["error", "fail", "warn", "expected", "known", "pass", "not_measured"]
_LEVELS: tuple[Level, ...] = (*WORST_FIRST[:3], "expected", *WORST_FIRST[3:])

LEVEL_NAMES: dict[Level, str] = {
    "error": "could not measure",
    "fail": "failed",
    "warn": "warned",
    "expected": "failed as expected",
    "known": "known",
    "pass": "passed",
    "not_measured": "not measured",
}

COLUMNS: dict[str, Callable[[Profile], int | None]] = {
    "budget": lambda profile: profile.budget_bytes,
    "peak": lambda profile: profile.peak_bytes,
    "weights": lambda profile: profile.weights_bytes,
    "activation": lambda profile: profile.activation_bytes,
    "KV cache": lambda profile: profile.kv_cache_bytes,
}

# For a reader who does not have the device that the run had.
ADVICE = "Where new figures are intended, download this run's JSON report and record them with"
ADVISED_COMMAND = "memprofile merge REPORT.json --update-baselines"


@dataclass(frozen=True)
class Finding:
    record: TestRecord
    verdict: Verdict

    @property
    def level(self) -> Level:
        expected = self.verdict.fails and self.record.outcome == "xfailed"
        return "expected" if expected and self.verdict.check != SKIP else self.verdict.status

    @property
    def fails(self) -> bool:
        return self.level in ("error", "fail")

    @property
    def notable(self) -> bool:
        return self.level not in ("pass", "not_measured")

    @property
    def is_gain(self) -> bool:
        return self.verdict.gained_bytes > 0

    @property
    def rank(self) -> tuple[int, bool]:
        """Sorts worst first, and a regression before a baseline that is only missing."""
        missing = self.verdict.needs_baseline and self.verdict.allowed_bytes is None
        return _LEVELS.index(self.level), missing

    @property
    def excess_bytes(self) -> int:
        measured, allowed = self.verdict.measured_bytes, self.verdict.allowed_bytes
        return 0 if measured is None or allowed is None else abs(measured - allowed)


class Digest:
    def __init__(self, report: Report) -> None:
        self.report = report

    @cached_property
    def tests(self) -> list[TestRecord]:
        """Those with anything to show, worst first, and then largest first."""

        def order(record: TestRecord) -> tuple[object, ...]:
            notable = (finding for finding in findings_of(record) if finding.notable)
            worst = min(((f.rank, -f.excess_bytes) for f in notable), default=None)
            peak = max((profile.peak_bytes for profile in record.instances), default=0)
            return worst is None, worst, record.body_passed, -peak, record.id

        return sorted((t for t in self.report.tests if t.instances or t.verdicts), key=order)

    @cached_property
    def profiles(self) -> list[Profile]:
        return [profile for record in self.tests for profile in record.instances]

    @cached_property
    def findings(self) -> list[Finding]:
        found = [finding for record in self.tests for finding in findings_of(record)]
        return sorted(found, key=lambda finding: finding.rank)

    @cached_property
    def notable(self) -> list[Finding]:
        """Failures and warnings, worst first, and one for each cause."""
        return [finding for finding in by_cause(self.findings) if finding.notable]

    @cached_property
    def gains(self) -> list[Finding]:
        """Of tests that an update would record, largest first."""
        gains = (f for f in self.findings if f.is_gain and f.record.body_passed)
        sound = (f for f in gains if not any(verdict.fails for verdict in f.record.verdicts))
        return sorted(sound, key=lambda finding: -finding.verdict.gained_bytes)

    @cached_property
    def counts(self) -> Counter[Level]:
        return Counter(finding.level for finding in self.findings)

    @cached_property
    def broken(self) -> list[TestRecord]:
        """Measured tests that failed by themselves, so that their figures may be partial."""
        explained = {each.test for each in self.report.uncompared}
        return [
            record
            for record in self.tests
            if record.outcome in ("failed", "error")
            and record.id not in explained
            and not (record.body_passed and any(verdict.fails for verdict in record.verdicts))
        ]

    @property
    def has_failures(self) -> bool:
        return bool(self.counts["error"] or self.counts["fail"] or self.report.problems)

    @property
    def failed(self) -> bool:
        return self.has_failures or any(each.blocks for each in self.report.uncompared)

    @property
    def obstacles(self) -> list[tuple[Level, str]]:
        """What kept the run, or a test, from a verdict. A text may have several lines."""
        listed: list[tuple[Level, str]] = [("error", problem) for problem in self.report.problems]
        for each in sorted(self.report.uncompared, key=lambda each: not each.blocks):
            subject = (
                f"could not compare {printable(each.test)}" if each.test else "could not compare"
            )
            listed.append(("error" if each.blocks else "warn", f"{subject}: {each.reason}"))
        return listed

    @property
    def code(self) -> list[str]:
        """What ran, with its commit where it has one."""
        return [
            f"{each.name} {each.commit[:10]}{' with changes' * each.modified} in {each.path}"
            if each.commit
            else f"{each.name} in {each.path}"
            for each in self.report.code
            if each.commit or not each.name.startswith("tests")
        ]

    @property
    def remarks(self) -> list[str]:
        """On the run as a whole."""
        count = len(self.report.left_out)
        left_out = f"left out {plural(count, 'test')} that the change cannot reach; see --all-tests"
        names = ", ".join(sorted({name for each in self.profiles for name in each.patches}))
        patched = f"patches that can change what is allocated (docs/patches.md): {names}"
        remarks = [
            *self.report.notes,
            *([left_out] if count else []),
            *([patched] if names else []),
        ]
        sized = [each.workspaces for each in self.profiles if each.workspaces]
        if (most := max(sized, key=lambda each: each.operators, default=None)) and most.operators:
            remarks.append(
                f"the catalogue has a workspace for {most.catalogued} of the "
                f"{plural(most.operators, 'operator')} that ran, and the rest got none"
            )
        return remarks

    @property
    def level(self) -> Level:
        if self.failed:
            return "warn" if self.report.report_only else "fail"
        if not self.counts["pass"] and not self.notable:
            return "pass" if self.report.left_out and not self.obstacles else "not_measured"
        return "warn" if self.counts["warn"] or self.broken or self.obstacles else "pass"

    @property
    def title(self) -> str:
        if self.failed:
            if self.report.report_only:
                return "Memory gate would fail (report only)"
            return "Memory gate failed" if self.has_failures else "Could not compare"
        if self.report.left_out and not self.profiles:
            return "Memory gate passed"
        if not self.profiles:
            return "Nothing was measured"
        if self.level == "not_measured":
            return "Nothing was judged"
        if self.broken:
            return f"No memory check failed, but {plural(len(self.broken), 'measured test')} did"
        caveats = ["warnings"] if self.counts["warn"] or self.obstacles else []
        caveats += [plural(self.counts["known"], "known fault")] if self.counts["known"] else []
        return " with ".join(filter(None, ["Memory gate passed", " and ".join(caveats)]))

    @property
    def instance_count(self) -> int:
        return sum(profile.is_instance for profile in self.profiles)

    @property
    def tally(self) -> str:
        tests = plural(sum(bool(record.instances) for record in self.tests), "test")
        measured = f"{plural(self.instance_count, 'instance')} in {tests}"
        if self.report.left_out:
            measured += f", {len(self.report.left_out):,} left out"
        checks = [f"{self.counts[lv]:,} {LEVEL_NAMES[lv]}" for lv in _LEVELS if self.counts[lv]]
        return f"{measured}; checks: {', '.join(checks)}" if checks else measured

    @property
    def devices(self) -> list[str]:
        """Each label says whether it is a real device, a virtual one or a dry run."""
        return sorted({profile.device for profile in self.profiles})

    @property
    def unmeasured(self) -> list[tuple[str, str, int]]:
        """Check, reason and count of what was not measured, the commonest first."""
        reasons = Counter(
            (finding.verdict.check, message_lines(finding.verdict)[0])
            for finding in self.findings
            if finding.level == "not_measured"
        )
        return [(check, reason, count) for (check, reason), count in _commonest(reasons)]

    @property
    def notes(self) -> list[tuple[str, int]]:
        return _commonest(Counter(note for profile in self.profiles for note in profile.notes))

    @property
    def needs_baselines(self) -> bool:
        blocked = {id(f.record) for f in self.findings if f.fails and not f.verdict.needs_baseline}
        return any(
            f.verdict.needs_baseline and f.level != "expected" and id(f.record) not in blocked
            for f in self.notable
        )


def _commonest(counts: Counter[_Key]) -> list[tuple[_Key, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def findings_of(record: TestRecord) -> list[Finding]:
    """Worst first, and otherwise as judged: causes before their symptoms."""
    found = (Finding(record, verdict) for verdict in record.verdicts)
    return sorted(found, key=lambda finding: finding.rank)


def one_for_each_cause(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Of one test. A failure that another explains becomes a line of that other's message."""
    return [_with_symptoms(v, verdicts) for v in verdicts if not _is_symptom(v, verdicts)]


def _with_symptoms(cause: Verdict, verdicts: Sequence[Verdict]) -> Verdict:
    key = cause.check, cause.instance_key
    own = [v for v in verdicts if (v.caused_by, v.instance_key) == key] if cause.fails else []
    if not own:
        return cause
    lines = cause.message.split("\n")
    remedy = [lines.pop()] if lines[-1].startswith(("  record ", "  first ")) else []
    for symptom in own:
        lines.append(f"  {'so':<9} {symptom.check}: {symptom.headline}")
        if not symptom.needs_baseline:
            lines += (line for line in symptom.message.split("\n") if line.startswith("  fix "))
    return replace(cause, message="\n".join([*lines, *remedy]))


def by_cause(findings: Sequence[Finding]) -> list[Finding]:
    """The same findings in the same order, with each symptom under its cause."""
    joined = []
    for finding in findings:
        verdicts = finding.record.verdicts
        if not _is_symptom(finding.verdict, verdicts):
            joined.append(Finding(finding.record, _with_symptoms(finding.verdict, verdicts)))
    return joined


def _is_symptom(verdict: Verdict, verdicts: Sequence[Verdict]) -> bool:
    cause = verdict.caused_by, verdict.instance_key
    return bool(cause[0]) and any(v.fails and (v.check, v.instance_key) == cause for v in verdicts)


def by_instance(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Runs of findings that can share a heading."""
    runs = groupby(findings, lambda f: (id(f.record), f.verdict.instance_key, f.level))
    return [list(run) for _, run in runs]


def line_at_fault(verdict: Verdict) -> Line | None:
    """Only the largest change's: a smaller one is not what failed."""
    return verdict.changes[0].line if verdict.changes else verdict.line


def message_lines(verdict: Verdict) -> list[str]:
    """The headline and the evidence, each printable. A newline in a name starts no line."""
    message = verdict.message
    if verdict.instance.strip():
        message = message.replace(verdict.instance, printable(verdict.instance))
    return [printable(line) for line in message.rstrip("\n").split("\n")]


def verdict_lines(verdict: Verdict) -> list[str]:
    headline, *evidence = message_lines(verdict)
    return [f"{printable(verdict.check)}: {headline}", *evidence]


def size_cell(size: int | None) -> str:
    return "-" if size is None else format_size(size)


def columns_in_use(profiles: Iterable[Profile]) -> list[str]:
    profiles = list(profiles)
    return [name for name, get in COLUMNS.items() if any(get(p) is not None for p in profiles)]


def engine_figures(profile: Profile) -> str:
    """The engine's own arithmetic, which is what is under test."""
    figures = profile.sizing.engine_figures if profile.sizing else {}
    return ", ".join(f"{name} {format_size(size)}" for name, size in figures.items())


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
