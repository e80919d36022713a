"""The docs' code runs, their links lead somewhere, and their tables match the code."""

import ast
import dataclasses
import re

import pytest
from markdown_it import MarkdownIt

from pytest_memprofile import Profile
from pytest_memprofile._checks import CHECKS
from pytest_memprofile._checks.limits import DEFAULTS
from pytest_memprofile._session.policies import parse_tolerance
from tests.pages import commands, patches, tutorial
from tests.project import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    tokens = MarkdownIt().parse(text_of(page))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.vllm] if "vllm" in code else [])
        for page in PAGES
        if (code := "".join(blocks(page, "python")))
    ],
)
def test_the_python_runs_under_the_config_beside_it(project, page):
    for number, code in enumerate(blocks(page, "python")):
        project.write(f"test_{number}.py", code)
    for config in blocks(page, "ini"):
        project.write("pytest.ini", config)
    run = project.update(device="virtual:4GiB")
    assert run.status == 0
    assert len(run.report["tests"]) == "".join(blocks(page, "python")).count("def test_")


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            slugs = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in slugs


def test_the_flags_and_make_targets_that_they_name_exist(project):
    docs, usage = "".join(map(text_of, PAGES)), project.pytest("--help").output
    flags = r"--memprofile[a-z-]*"
    assert set(re.findall(flags, docs)) == set(re.findall(rf"^  ({flags})", usage, re.MULTILINE))
    targets = re.findall(r"^([a-z-]+):", text_of(ROOT / "Makefile"), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([a-z-]+)", docs, re.MULTILINE)) <= set(targets)


def test_the_table_of_tolerances_is_the_codes():
    row = r"^\| \[`(\w+)`\]\S+ \| \w+ \| (.*?) \| (.*?) \|"
    rows = re.findall(row, text_of(ROOT / "docs/checks.md"), re.MULTILINE)
    assert [name for name, *_ in rows] == list(CHECKS)
    assert {name: tuple(map(parse_tolerance, cells)) for name, *cells in rows} == DEFAULTS


def test_every_field_of_a_profile_is_described():
    reference = text_of(ROOT / "docs/reference.md")
    assert [f.name for f in dataclasses.fields(Profile) if f"`{f.name}`" not in reference] == []


@pytest.mark.parametrize("module", [commands, patches], ids=lambda module: module.PAGE.name)
def test_a_generated_page_is_up_to_date(module, tmp_path):
    assert text_of(module.PAGE) == module.page(tmp_path), "run `make docs`"


@pytest.mark.long
def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = tutorial.page(tmp_path)
    assert text_of(tutorial.PAGE) == page, "run `make docs`"
    verdicts = re.findall(r"^Memory gate (passed|failed)", page, re.MULTILINE)
    assert verdicts == ["passed", "passed", "failed", "passed"]


def test_each_message_in_troubleshooting_is_the_codes():
    sources = (ROOT / "pytest_memprofile").rglob("*.py")
    nodes = (node for file in sources for node in ast.walk(ast.parse(text_of(file))))
    said = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    said.append(text_of(ROOT / "pytest_memprofile/_simulation/ascend/driver/devices.cpp"))
    listed = re.findall(r"^\| `(.+?)` \|", text_of(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    assert len(listed) > 20
    assert [message for message in listed if not any(message in text for text in said)] == []


def test_the_newest_entry_of_the_changelog_is_this_version():
    newest = re.search(r"^## (.*)", text_of(ROOT / "CHANGELOG.md"), re.MULTILINE)[1]
    assert f'version = "{newest}"' in text_of(ROOT / "pyproject.toml")
