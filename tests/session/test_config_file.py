"""Settings as people write them, in each of pytest's config files."""

import contextlib
import textwrap

import pytest
from _pytest.config import _prepareconfig

from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.sizes import GiB, KiB, MiB
from pytest_memprofile._session import options, start
from pytest_memprofile._session.settings import read_device, read_settings

TOLERANCES = {"peak": Tolerance(16 * MiB, 0.05), "layer_growth": Tolerance(64 * KiB)}
INI = """
    memprofile = yes  # always
    memprofile_device = 'virtual:1Gi' ; small
    memprofile_baselines = "our figures"  # committed
    memprofile_timeout = 90 # seconds
    memprofile_max_layer_growth = 1048576
    memprofile_disable = sleep,  # flaky
        teardown
    memprofile_tolerances =  # wide
        peak = "5%, 16 MiB"  # measured
        layer_growth = 65536
"""
TOML = """
    memprofile = true
    memprofile_device = "virtual:1Gi"
    memprofile_baselines = "our figures"
    memprofile_timeout = 90
    memprofile_max_layer_growth = 1048576
    memprofile_disable = ["sleep", "teardown"]
    memprofile_tolerances = """
TABLE = '{ peak = "5%, 16 MiB", layer_growth = 65536 }'
LINES = '["peak = 5%, 16 MiB", "layer_growth = 64 KiB"]'


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Has pytest read a config file, and turns no device on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setattr(start, "prepare_if_possible", lambda *_: None)
    with contextlib.ExitStack() as stack:

        def configure(text, *flags, name="pytest.ini", section="pytest"):
            (tmp_path / name).write_text(f"[{section}]\n{textwrap.dedent(text)}\n")
            config = _prepareconfig(["-p", "pytest_memprofile.plugin", *flags])
            stack.callback(config._ensure_unconfigure)
            return config

        yield configure


def settings_of(config):
    return read_settings(config, alias_is_taken=False)


@pytest.mark.parametrize(
    ("name", "section", "text"),
    [
        ("pytest.ini", "pytest", INI),
        ("tox.ini", "pytest", INI),
        ("setup.cfg", "tool:pytest", INI),
        ("pyproject.toml", "tool.pytest", TOML + TABLE),
        ("pyproject.toml", "tool.pytest", TOML + LINES),
        ("pyproject.toml", "tool.pytest.ini_options", TOML + TABLE),
        ("pyproject.toml", "tool.pytest.ini_options", TOML + LINES),
        pytest.param(
            "pytest.toml",
            "pytest",
            TOML + TABLE,
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="new in pytest 9"),
        ),
    ],
    ids=lambda value: value.splitlines()[-1][-24:],
)
def test_every_file_gives_the_same_settings(configure, tmp_path, name, section, text):
    config = configure(text, name=name, section=section)
    settings = settings_of(config)
    assert options.is_gated(config, config.option)
    assert read_device(config, config.option).total_bytes == GiB
    assert (settings.baselines, settings.timeout) == (tmp_path / "our figures", 90)
    assert settings.policy == Policy(TOLERANCES, ("sleep", "teardown"), MiB)


@pytest.mark.parametrize(
    ("written", "folder"),
    [("run#1", "run#1"), ('"run #1" # ours', "run #1"), ("Li's", "Li's"), ("# none", "baselines")],
)
def test_a_path_keeps_what_is_neither_quote_nor_comment(configure, tmp_path, written, folder):
    config = configure(f"memprofile_baselines = {written}")
    assert settings_of(config).baselines == tmp_path / folder


def test_a_flag_wins_over_an_override_and_that_over_the_file(configure, tmp_path):
    key, override = "memprofile_baselines = file", ("-o", "memprofile_baselines=run #1")
    assert settings_of(configure(key, *override)).baselines == tmp_path / "run #1"
    config = configure(key, "--memprofile-baselines=flag", *override)
    assert settings_of(config).baselines == tmp_path / "flag"


@pytest.mark.parametrize(
    ("text", "flags", "limits"),
    [
        ("", [], False),
        ("memprofile_dry_run = on", [], True),
        ("memprofile_limits = false", ["--memprofile-dry-run"], False),
        ("memprofile_limits = false", ["--memprofile-limits"], True),
        ("memprofile_limits = true", ["--memprofile-no-limits"], False),
    ],
)
def test_limits_follow_the_dry_run_unless_set(configure, text, flags, limits):
    assert settings_of(configure(text, *flags)).limits is limits


def test_zero_needs_no_unit(configure):
    text = "memprofile_max_layer_growth = 0\nmemprofile_tolerances = { peak = 0 }"
    config = configure(text, name="pyproject.toml", section="tool.pytest")
    assert settings_of(config).policy == Policy({"peak": Tolerance()}, max_layer_growth=0)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('memprofile_tolerances = "peak = 5"', "peak = 5 is ambiguous; add a unit"),
        ("memprofile_tolerances.peak = 5", "peak = 5 is ambiguous"),
        ("memprofile_tolerances.peak = 0.05", "peak = 0.05 is ambiguous"),
        ('memprofile_tolerances = ["peak = 5%", "PEAK = 6%"]', "peak is given twice"),
        ("memprofile_tolerances = 5", "Expected .*, got `int`"),
        ('memprofile_baselines = ["a", "b"]', "Expected `str`, got `array`"),
        ("memprofile_timeout = 0", "a timeout is a positive number"),
        ("memprofile_timeout = true", "Expected .*, got `bool`"),
        ("memprofile_dry_run = 2", "use true or false, not 2"),
    ],
)
def test_a_bad_value_is_named(configure, line, said):
    with pytest.raises(pytest.UsageError, match=rf"pyproject.toml: memprofile_\w+: {said}"):
        settings_of(configure(line, name="pyproject.toml", section="tool.pytest"))


@pytest.mark.parametrize("key", ["MEMPROFILE_UPDATE", "memprofile-update"])
def test_a_key_in_another_spelling_is_refused(configure, key):
    with pytest.raises(pytest.UsageError, match=f"{key}: write this key as memprofile_update"):
        configure(f"{key} = true")


def test_an_indented_key_does_not_become_part_of_a_path(configure):
    with pytest.raises(pytest.UsageError, match="is the next key indented"):
        settings_of(configure("memprofile_baselines = ours\n  memprofile_timeout = 5"))


@pytest.mark.parametrize(
    ("name", "section"),
    [
        ("pyproject.toml", "tool.memprofile"),
        ("pyproject.toml", "tool.pytest-memprofile.tolerances"),
        ("pytest.ini", "memprofile"),
    ],
)
def test_a_table_of_our_own_is_refused(configure, tmp_path, name, section):
    (tmp_path / "pytest.ini").touch()
    with pytest.raises(pytest.UsageError, match=rf"{name}: \[{section}\] is not read; move"):
        configure('peak = "5%"', name=name, section=section)
