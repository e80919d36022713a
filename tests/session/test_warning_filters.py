"""pytest's warning filters, applied to the checks' warnings."""

import pytest

from tests.session.suites import write_suite

SUITE = """
    def test_unfiltered(memprofile):
        encode(memprofile)

    @pytest.mark.filterwarnings("error")
    def test_blanket_error(memprofile):
        encode(memprofile)

    @pytest.mark.filterwarnings("ignore::pytest_memprofile.BaselineWarning")
    def test_ignored(memprofile):
        encode(memprofile)

    @pytest.mark.filterwarnings("error::pytest_memprofile.MemprofileWarning")
    def test_error(memprofile):
        encode(memprofile)

    @pytest.mark.filterwarnings("error::pytest_memprofile.CheckWarning")
    def test_other_class(memprofile):
        encode(memprofile)

    @pytest.mark.filterwarnings("error:teardown:pytest_memprofile.MemprofileWarning")
    def test_other_check(memprofile):
        encode(memprofile)

    @pytest.mark.filterwarnings("ignore::pytest_memprofile.MemprofileWarning")
    def test_failure(memprofile):
        memprofile.start(lambda: block_of(64 * MiB), fraction=0.01)
"""


@pytest.fixture(scope="module")
def run(module_project):
    write_suite(module_project, SUITE)
    return module_project.check()


@pytest.mark.parametrize(
    ("test", "statuses"),
    [
        ("test_unfiltered", {"warn"}),
        ("test_blanket_error", {"warn"}),
        ("test_ignored", set()),
        ("test_error", {"fail"}),
        ("test_other_class", {"warn"}),
        ("test_other_check", {"warn"}),
        ("test_failure", {"fail"}),
    ],
)
def test_only_a_filter_that_names_the_warning_changes_it(run, test, statuses):
    record = run.test(test)
    assert {v["status"] for v in record["verdicts"]} - {"pass", "not_measured"} == statuses
    assert record["outcome"] == ("failed" if "fail" in statuses else "passed")


@pytest.mark.long
def test_xdist_workers_start_where_every_warning_is_an_error(project):
    project.write("test_it.py", "def test_it(): pass")
    assert "1 passed" in project.gate("-n", "1", "-W", "error").output
