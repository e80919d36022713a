from types import SimpleNamespace

import pytest

from pytest_memprofile._cli import main
from pytest_memprofile._reports import write_report
from tests.reports.samples import report


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `memprofile` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def save(tmp_path):
    def write(name, *records, **changes):
        write_report(report(*records, **changes), "json", f"{tmp_path}/{name}")
        return name

    return write
