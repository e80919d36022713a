"""Whatever a test or an instance is called, every report shows the name as text."""

from xml.etree import ElementTree

import pytest

from pytest_memprofile._printable import log_line, printable
from pytest_memprofile._reports import render
from pytest_memprofile._reports.annotations import annotations
from pytest_memprofile._reports.junit import properties
from pytest_memprofile._reports.terminal import failure_text, summary_lines
from tests.reports.parsing import Page, rendered_markdown, workflow_commands
from tests.reports.samples import HOSTILE_NAMES, hostile_report

HARMLESS = hostile_report("harmless")
each_name = pytest.mark.parametrize("name", HOSTILE_NAMES, ids=range(len(HOSTILE_NAMES)))


def in_a_log(name):
    return printable(name).replace("##[", "##\\[")


def test_only_what_cannot_be_seen_is_changed():
    assert printable("视觉 <b>|`\n\x1b\u202e") == "视觉 <b>|`\\n\\x1b\\u202e"
    assert log_line("  ::error::x ##[error]") == "  \\::error::x ##\\[error]"
    assert log_line("test_x.py::test_a") == "test_x.py::test_a"


@each_name
def test_terminal(name):
    def lines(report):
        summary = summary_lines(report, width=200, verbose=True, evidence=True)
        return [text for text, _ in summary] + failure_text(report.tests[0].verdicts).split("\n")

    shown = lines(hostile_report(name))
    assert all(map(str.isprintable, shown))
    assert len(shown) == len(lines(HARMLESS))
    assert workflow_commands("\n".join(shown)) == []
    assert f"tests/test_x.py::test_a[{in_a_log(name)}]" in shown


@each_name
def test_markdown(name):
    text = render(hostile_report(name), "markdown")
    page = rendered_markdown(text)
    assert page.tags == rendered_markdown(render(HARMLESS, "markdown")).tags
    # A row of differences, two headings and two rows of figures. A later part names one test only.
    shown = page.text.partition("What was protected")[0]
    assert shown.count(f"tests/test_x.py::test_a[{in_a_log(name)}]") == 5
    assert workflow_commands(text) == []


@each_name
def test_html(name):
    def structure(page):
        return [(tag, list(attributes)) for tag, attributes in page.elements]

    page = Page(render(hostile_report(name), "html"))
    assert structure(page) == structure(Page(render(HARMLESS, "html")))
    assert f"tests/test_x.py::test_a[{printable(name)}]" in page.text


@each_name
def test_annotations(name):
    commands = annotations(hostile_report(name))
    assert len(commands) == len(annotations(HARMLESS))
    for command in commands[1:]:
        assert command.isprintable()
        _, head, message = command.split("::", 2)
        assert [item.split("=")[0] for item in head.split(",")] == ["error file", "line", "title"]
        assert printable(name) in message.replace("%0A", "\n").replace("%25", "%")


@each_name
def test_junit(name):
    key, value = properties(hostile_report(name).tests[0])[0]
    xml = ElementTree.tostring(ElementTree.Element("property", name=key, value=value))
    assert ElementTree.fromstring(xml).get("name") == f"memprofile.{printable(name)}.device"
