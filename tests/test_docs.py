"""The docs' code runs, their links lead somewhere, and their tables match the code."""

import dataclasses
import re

import pytest
from markdown_it import MarkdownIt

from pytest_memprofile import Profile
from pytest_memprofile._checks import CHECKS
from pytest_memprofile._checks.limits import DEFAULTS
from pytest_memprofile._session.policies import parse_tolerance
from tests import patch_page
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


def test_the_page_of_patches_is_the_inventorys():
    assert text_of(patch_page.PAGE) == patch_page.page(), "run `make docs`"
