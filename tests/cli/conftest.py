import pytest

from pytest_memprofile._reports import write_report
from tests.reports.samples import report


@pytest.fixture
def save(tmp_path):
    def write(name, *records, **changes):
        write_report(report(*records, **changes), "json", f"{tmp_path}/{name}")
        return name

    return write
