import html
import json
import os
import re
import shutil
import subprocess

import pytest

from pytest_memprofile._data.profile import Requests, Retained, Teardown
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._reports import render
from tests.reports.parsing import Page
from tests.reports.samples import (
    HOSTILE_NAMES,
    encoder,
    engine,
    hostile_report,
    record,
    regression,
    report,
)

SHARED = record("t.py::test_shared", engine("a"), engine("b", excess=256 * MiB))


def page_of(*records):
    return Page(render(report(*records), "html"))


def test_the_page_fetches_and_runs_nothing():
    text = render(report(SHARED, regression()), "html")
    assert not re.search(r"<script|<link|<img|\bsrc=|\bhref=|url\(|@import|https?:", text)


def test_every_measured_test_has_a_card_and_the_failing_one_is_open():
    fine = [record(f"t.py::test_{number}") for number in range(200)]
    page = page_of(*fine, regression(), record("t.py::test_plain", instances=(), verdicts=()))
    assert ["open" in card for card in page.of_class("test")] == [True] + [False] * 200
    assert "test_plain" not in page.text


def test_it_opens_with_what_changed_and_what_was_protected():
    top = page_of(record("t.py::test_fine"), regression()).text.partition("test_fine")[0]
    changed, _, protected = top.partition("What was protected")
    assert "blocks keeps 1 MiB more after every layer" in changed
    assert re.search(r"Held:.*layer_growth.*Not measured in any test:.*sleep", protected, re.DOTALL)
    assert "No figure moved" in page_of(record()).text
    assert "No figure moved" not in changed


def test_growth_is_drawn_against_the_baseline_beside_the_tensors_kept():
    page = page_of(regression())
    [bars] = [attributes for attributes in page.of_class("grown") if "d" in attributes]
    tops = [float(top) for top in re.findall(r"M[\d. ]+V([\d.]+)", bars["d"])]
    assert len(set(tops)) == 8
    assert tops == sorted(tops, reverse=True)
    assert "baseline 0 B" in page.text
    assert "after each layer of blocks1 × [256, 1024] float321 MiB" in page.text
    assert not page_of(record()).of_class("grown")


def test_a_leak_over_requests_and_what_outlived_the_instance():
    served = tuple(range(1, 1001))
    requests = Requests(1000, served, tuple(n * MiB for n in served), (0,) * 1000)
    left = Teardown(64 * MiB, (Retained(2, 64 * MiB, holder="registry"),))
    text = page_of(record("t.py::t", encoder(requests=requests, teardown=left))).text
    assert "Device memory between requests" in text
    assert "Host memory" not in text
    assert "after closing2 × block64 MiBheld by registry" in text


def test_an_instance_of_which_nothing_was_measured():
    empty = encoder(
        peak_bytes=0, weights=0, activation_bytes=0, phases=(), stacks=(), errors=("it died",)
    )
    assert "it died" in page_of(record("t.py::t", empty)).text


# The report allows no script, so a page around it does the measuring.
INSPECTOR = """<!doctype html><meta charset="utf-8"><pre></pre>
<iframe width="{width}" height="800" srcdoc="{report}" onload="
  const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  const widths = (query) => all(query).map((node) => node.getBoundingClientRect().width);
  const style = this.contentWindow.getComputedStyle(page.body);
  document.querySelector('pre').textContent = JSON.stringify({{
    title: page.title, colours: [style.backgroundColor, style.color],
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    tests: all('.test h2').map((node) => node.textContent), foreign: all('script, img').length,
    track: widths('.test[open] .track')[0], held: widths('.test[open] .slot .held').slice(0, 2),
    budgets: widths('.test[open] .slot .budget').slice(0, 2), charts: widths('.test[open] svg'),
  }});"></iframe>"""


@pytest.mark.parametrize(
    ("dark", "width"), [(False, 1200), (True, 380)], ids=["light", "dark phone"]
)
def test_in_chromium(tmp_path, dark, width):
    chromium = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    hostile = [hostile_report(name).tests[0] for name in HOSTILE_NAMES]
    text = html.escape(render(report(SHARED, *hostile), "html"))
    (file := tmp_path / "page.html").write_text(INSPECTOR.format(width=width, report=text), "utf-8")
    command = [
        *(chromium, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--blink-settings=preferredColorScheme={0 if dark else 1}",
        *(f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", file.as_uri()),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))

    assert (seen["title"], seen["foreign"], seen["overflow"]) == ("Memory gate failed", 0, 0)
    assert len(seen["tests"]) == 1 + len(hostile)
    assert f"tests/test_x.py::test_a[{HOSTILE_NAMES[0]}]" in seen["tests"]
    background, ink = (sum(map(int, re.findall(r"\d+", colour))) for colour in seen["colours"])
    assert (ink - background if dark else background - ink) > 500
    # Each has a quarter of the device, and b takes a quarter more than that.
    quarter = seen["track"] / 4
    assert seen["budgets"] == pytest.approx([quarter, quarter], abs=1)
    assert seen["held"] == pytest.approx([quarter, quarter * 1.25], abs=1)
    assert min(seen["charts"]) > 200
