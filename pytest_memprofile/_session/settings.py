"""A gated run's settings: its flags over its config file."""

import argparse
import contextlib
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pytest

from pytest_memprofile._data.faults import parse_reason
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._devices.detect import resolve_device
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._session.options import ALIAS, from_config_file
from pytest_memprofile._session.policies import with_setting

ReportKind = Literal["json", "html", "markdown"]
_REPORT_KINDS: tuple[ReportKind, ...] = ("json", "html", "markdown")
_DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Settings:
    update: bool
    prune: bool
    accept: str | None  # the reason for which this run's faults become known
    report_only: bool
    memory_only: bool
    limits: bool  # engines are taken to theirs, unless a marker says otherwise
    require_measurement: bool
    baselines: Path
    reports: dict[ReportKind, str]
    policy: Policy
    timeout: float
    record_flags: tuple[str, ...]  # what makes a run like this one record its baselines

    def record_command(self, test_id: str, *, prune: bool = False) -> str:
        update, *where = self.record_flags
        return shlex.join(["pytest", test_id, "--memprofile-prune" if prune else update, *where])


class _Sources:
    def __init__(self, config: pytest.Config, flags: argparse.Namespace) -> None:
        self._config, self._flags = config, flags

    def flag(self, name: str) -> Any:
        return getattr(self._flags, f"memprofile_{name}", None)

    def value(self, name: str) -> Any:
        flag = self.flag(name)
        return from_config_file(self._config, f"memprofile_{name}") if flag is None else flag

    def path(self, name: str) -> str | None:
        """A flag's path starts where pytest was run, and a config file's at the root."""
        if not (text := self.value(name)):
            return None
        start = self._config.invocation_params.dir if self.flag(name) else self._config.rootpath
        return f"{start / Path(text).expanduser()}{'/' if text.endswith('/') else ''}"

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except MemprofileError as error:
            source = f"{self._config.inipath or '-o'}: memprofile_{name}"
            if self.flag(name) or not self.value(name):
                source = _flag_of(name)
            raise pytest.UsageError(f"{source}: {error}") from None


def _flag_of(name: str) -> str:
    return f"--memprofile-{name.replace('_', '-')}"


def read_device(config: pytest.Config, flags: argparse.Namespace) -> DeviceSpec:
    sources = _Sources(config, flags)
    with sources.blaming("device"):
        dry_run = bool(sources.value("dry_run"))
        spec = resolve_device(sources.value("device") or "auto", dry_run=dry_run)
    with sources.blaming("one_rank"):
        one_rank = bool(sources.value("one_rank"))
        if one_rank and not dry_run:
            raise MemprofileError("one rank alone computes wrong values; add --memprofile-dry-run")
    return replace(spec, one_rank=one_rank)


def read_models(config: pytest.Config, flags: argparse.Namespace) -> str | None:
    sources = _Sources(config, flags)
    folder = sources.path("models")
    with sources.blaming("models"):
        if folder and not Path(folder).is_dir():
            raise MemprofileError(f"{folder} is not a folder; name one that holds ORG/NAME folders")
    return folder


def read_settings(config: pytest.Config, *, alias_is_taken: bool) -> Settings:
    sources = _Sources(config, config.option)
    with sources.blaming("timeout"):
        timeout = parse_seconds(sources.value("timeout") or _DEFAULT_TIMEOUT)
    record_flags = ["--memprofile-update" if alias_is_taken else ALIAS]
    record_flags += [
        f"--memprofile-{n}={v}" for n in ("device", "baselines", "models") if (v := sources.flag(n))
    ]
    record_flags += [_flag_of(n) for n in ("dry_run", "one_rank", "memory_only") if sources.flag(n)]
    if (limits := sources.flag("limits")) is not None:
        record_flags.append(_flag_of("limits" if limits else "no_limits"))
    limits = sources.value("limits")
    accept = sources.flag("accept")
    try:
        accept = None if accept is None else parse_reason(accept)
    except MemprofileError as error:
        raise pytest.UsageError(f"--memprofile-accept: {error}") from None
    return Settings(
        update=bool(sources.value("update") or sources.flag("prune") or accept),
        accept=accept,
        prune=bool(sources.value("prune")),
        report_only=bool(sources.value("report_only")),
        memory_only=bool(sources.value("memory_only")),
        limits=bool(sources.value("dry_run") if limits is None else limits),
        require_measurement=bool(sources.value("require_measurement")),
        baselines=Path(sources.path("baselines") or config.rootpath / "baselines"),
        reports={kind: path for kind in _REPORT_KINDS if (path := sources.path(kind))},
        policy=_read_policy(sources),
        timeout=timeout,
        record_flags=tuple(record_flags),
    )


def parse_seconds(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < (seconds := float(value)) < math.inf:
            return min(seconds, 1e6)  # the most that poll() can wait
    raise MemprofileError(f"a timeout is a positive number of seconds, not {value!r}")


def _read_policy(sources: _Sources) -> Policy:
    policy = Policy()
    for name in ("tolerances", "disable", "max_layer_growth", "missing_baseline"):
        if value := sources.value(name):
            with sources.blaming(name):
                policy = with_setting(
                    policy, name, _table(value) if name == "tolerances" else value
                )
    return policy


def _table(lines: list[str]) -> dict[str, str]:
    table: dict[str, str] = {}
    for line in lines:
        check, equals, tolerance = line.lower().partition("=")
        if not equals:
            raise MemprofileError(f'write each line like "peak = 5%, 16 MiB", not {line!r}')
        if check.strip() in table:
            raise MemprofileError(f"{check.strip()} is given twice; keep one")
        table[check.strip()] = tolerance.strip()
    return table
