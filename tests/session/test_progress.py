from tests.session.suites import write_suite

SUITE = """
from pytest_memprofile._session import progress

def test_quick(memprofile):
    memprofile.start(list, name="quick")

def test_slow(memprofile, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    memprofile.start(time.sleep, 3, name="slow")
"""


def test_only_a_long_start_up_says_which_phase_it_is_in(project):
    write_suite(project, SUITE)
    run = project.check()
    assert run.status == 0
    assert "memprofile: slow is starting: load" in run.output
    assert "quick is starting" not in run.output
