"""The flags and config-file keys, and whether they turn the gate on."""

import argparse

import pytest

from pytest_memprofile._session.config_file import read_keys

ALIAS = "--update-baselines"
GATE = "memprofile-gate"  # the name under which a gated run registers its working object

MARKER = (
    "memprofile(enabled=True, max_layer_growth=None, tolerances={}, disable=[], "
    "missing_baseline=None, devices=None, limits=None): how the memory gate judges this test"
)
_SWITCHES = {
    "memprofile": "measure memory, and fail the tests whose instances regress",
    "memprofile-update": f"measure, and write the baselines (also {ALIAS})",
    "memprofile-prune": "update, and remove the stale baselines",
    "memprofile-report-only": "measure and report, but fail nothing",
    "memprofile-dry-run": "shapes only, for full-size models on a virtual device",
    "memprofile-one-rank": "in a dry run, run only the first of an engine's tensor-parallel ranks",
    "memprofile-memory-only": "judge each test on its memory alone, and not on its assertions",
}
_VALUES = {
    "memprofile-device": (
        "D",
        "auto (default), npu, cuda, virtual:4GiB[x2], virtual:cuda or virtual:PRESET",
    ),
    "memprofile-baselines": ("DIR", "default: baselines/ under pytest's root"),
    "memprofile-models": ("DIR", "read the model ORG/NAME from DIR/ORG/NAME, if that exists"),
    "memprofile-json": ("F", "write a JSON report; in a folder, each run gets a file of its own"),
    "memprofile-html": ("F", "write an HTML report"),
    "memprofile-markdown": ("F", "write a Markdown report"),
    "memprofile-snapshots": ("DIR", "save the allocator's snapshots, for PyTorch's memory_viz"),
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("memprofile", "LLM memory gate")
    # Flags default to None, so that they never mask the config file.
    for name, text in _SWITCHES.items():
        group.addoption(f"--{name}", action="store_true", default=None, help=text)
        parser.addini(name.replace("-", "_"), text, type="bool")
    for name, (metavar, text) in _VALUES.items():
        group.addoption(f"--{name}", metavar=metavar, default=None, help=text)
        parser.addini(name.replace("-", "_"), text)
    limits = "take each vLLM engine to its limits before it ends (default: in a dry run)"
    group.addoption("--memprofile-limits", action="store_true", default=None, help=limits)
    group.addoption(
        "--memprofile-no-limits",
        action="store_false",
        dest="memprofile_limits",
        default=None,
        help="send engines only the tests' own requests",
    )
    parser.addini("memprofile_limits", limits, type="bool", default=None)
    group.addoption(
        "--memprofile-accept",
        metavar="REASON",
        default=None,
        help="update, and store this run's faults as known, for this reason",
    )
    parser.addini("memprofile_tolerances", 'lines such as "peak = 5%, 16 MiB"', type="linelist")
    parser.addini("memprofile_disable", "checks to turn off", type="args")
    parser.addini("memprofile_max_layer_growth", "a limit on top of the baselines")
    parser.addini("memprofile_missing_baseline", "auto (default), fail or warn")
    parser.addini("memprofile_require_measurement", "fail a run that measured nothing", type="bool")
    parser.addini("memprofile_timeout", "seconds for a separate instance to answer (default 600)")


def is_gated(config: pytest.Config, flags: argparse.Namespace) -> bool:
    by_flag = ("memprofile", "memprofile_update", "memprofile_prune", "memprofile_report_only")
    accepts = getattr(flags, "memprofile_accept", None) is not None
    if accepts or any(getattr(flags, name, None) for name in by_flag):
        return True
    keys = read_keys(config, flags)
    return any(keys[name].is_on() for name in ("memprofile", "memprofile_update") if name in keys)


def someone_else_has_alias(parser: pytest.Parser) -> bool:
    groups = [group for group in (parser._anonymous, *parser._groups) if group.name != "memprofile"]
    return any(ALIAS in option.names() for group in groups for option in group.options)


def claim_alias(parser: pytest.Parser) -> bool:
    """Call only if the alias was typed, since a conftest loaded later could still define it."""
    if someone_else_has_alias(parser):
        return False
    parser.getgroup("memprofile").addoption(
        ALIAS, action="store_true", dest="memprofile_update", default=None, help=argparse.SUPPRESS
    )
    return True
