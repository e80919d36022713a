"""A gated run's settings: its flags over its config file."""

import argparse
import contextlib
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import pytest

from pytest_memprofile._backends import backend_of
from pytest_memprofile._backends.detect import resolve_device
from pytest_memprofile._data.faults import parse_reason
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._session.config_file import Given, read_keys
from pytest_memprofile._session.options import ALIAS
from pytest_memprofile._session.policies import tolerance_table, with_setting

ReportKind = Literal["json", "html", "markdown"]
_REPORT_KINDS: tuple[ReportKind, ...] = ("json", "html", "markdown")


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


class _Values(msgspec.Struct, frozen=True):
    """What a flag or a key may hold, by its name after `memprofile_`."""

    update: bool = False
    prune: bool = False
    report_only: bool = False
    dry_run: bool = False
    one_rank: bool = False
    memory_only: bool = False
    limits: bool | None = None
    require_measurement: bool = False
    device: str = "auto"
    baselines: str = ""
    models: str = ""
    snapshots: str = ""
    json: str = ""
    html: str = ""
    markdown: str = ""
    timeout: float | str = 600
    tolerances: dict[str, Any] | list[str] | str | None = None
    disable: list[str] | str | None = None
    max_layer_growth: int | float | str | None = None
    missing_baseline: str | None = None


class _Sources:
    def __init__(self, config: pytest.Config, flags: argparse.Namespace) -> None:
        self._config, self._flags = config, flags
        self._given: dict[str, Given] = {}
        keys, values = read_keys(config, flags), {}
        for field in msgspec.structs.fields(_Values):
            name, flag = field.name, self.flag(field.name)
            given = keys.get(f"memprofile_{name}") if flag is None else Given(flag, _flag_of(name))
            if given is not None:
                self._given[name] = given
                value = given.is_on() if field.type in (bool, bool | None) else given.value
                with self.blaming(name):
                    values[name] = msgspec.convert(value, field.type)
        self.values = _Values(**values)

    def flag(self, name: str) -> Any:
        return getattr(self._flags, f"memprofile_{name}", None)

    def path(self, name: str) -> str | None:
        """A flag's path starts where pytest was run, and a config file's at the root."""
        if not (text := getattr(self.values, name).strip("\n")):
            return None
        with self.blaming(name):
            if "\n" in text:
                raise MemprofileError(f"{text!r} is several lines; is the next key indented?")
        start = self._config.invocation_params.dir if self.flag(name) else self._config.rootpath
        return f"{start / Path(text).expanduser()}{'/' if text.endswith('/') else ''}"

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (MemprofileError, msgspec.ValidationError) as error:
            source = self._given[name].source if name in self._given else _flag_of(name)
            raise pytest.UsageError(f"{source}: {error}") from None


def _flag_of(name: str) -> str:
    return f"--memprofile-{name.replace('_', '-')}"


def read_device(config: pytest.Config, flags: argparse.Namespace) -> DeviceSpec:
    sources = _Sources(config, flags)
    values = sources.values
    with sources.blaming("device"):
        spec = resolve_device(values.device or "auto", dry_run=values.dry_run)
    with sources.blaming("one_rank"):
        if values.one_rank and not values.dry_run:
            raise MemprofileError("one rank alone computes wrong values; add --memprofile-dry-run")
    return replace(spec, one_rank=values.one_rank)


def read_models(config: pytest.Config, flags: argparse.Namespace) -> str | None:
    sources = _Sources(config, flags)
    folder = sources.path("models")
    with sources.blaming("models"):
        if folder and not Path(folder).is_dir():
            raise MemprofileError(f"{folder} is not a folder; name one that holds ORG/NAME folders")
    return folder


def read_snapshots(
    config: pytest.Config, flags: argparse.Namespace, spec: DeviceSpec
) -> str | None:
    sources = _Sources(config, flags)
    folder = sources.path("snapshots")
    with sources.blaming("snapshots"):
        if folder and not backend_of(spec).has_caching_allocator:
            raise MemprofileError(
                "the generic device has no allocator to take a snapshot of; use virtual:cuda, "
                "a preset or a card"
            )
        if folder and Path(folder).is_file():
            raise MemprofileError(f"{folder} is a file; name a folder")
    return folder


def read_settings(config: pytest.Config, *, alias_is_taken: bool) -> Settings:
    sources = _Sources(config, config.option)
    values = sources.values
    with sources.blaming("timeout"):
        timeout = parse_seconds(values.timeout)
    record_flags = ["--memprofile-update" if alias_is_taken else ALIAS]
    record_flags += [
        f"--memprofile-{n}={v}" for n in ("device", "baselines", "models") if (v := sources.flag(n))
    ]
    record_flags += [_flag_of(n) for n in ("dry_run", "one_rank", "memory_only") if sources.flag(n)]
    if (limits := sources.flag("limits")) is not None:
        record_flags.append(_flag_of("limits" if limits else "no_limits"))
    accept = sources.flag("accept")
    try:
        accept = None if accept is None else parse_reason(accept)
    except MemprofileError as error:
        raise pytest.UsageError(f"--memprofile-accept: {error}") from None
    return Settings(
        update=bool(values.update or sources.flag("prune") or accept),
        accept=accept,
        prune=values.prune,
        report_only=values.report_only,
        memory_only=values.memory_only,
        limits=values.dry_run if values.limits is None else values.limits,
        require_measurement=values.require_measurement,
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
        if (value := getattr(sources.values, name)) is not None:
            with sources.blaming(name):
                value = tolerance_table(value) if name == "tolerances" else value
                policy = with_setting(policy, name, value)
    return policy
