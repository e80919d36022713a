import pytest

from pytest_memprofile._data.policy import Tolerance
from pytest_memprofile._data.sizes import format_size, parse_size
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._session.policies import parse_tolerance


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("1.5 GiB", 3 << 29),
        ("512MB", 512_000_000),
        (1048576, 1 << 20),
        (" 2 kib", 2048),
        ("2Gi", 2 << 30),
        ("512Mi", 512 << 20),
        (1e6, 10**6),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize("typed", ["4G", "1,5 GiB", "-1", "0.05", "nan", "", None, True, "3 pages"])
def test_what_is_not_clearly_a_size_is_refused(typed):
    with pytest.raises(MemprofileError, match=r"write|use|add"):
        parse_size(typed)


@pytest.mark.parametrize(
    ("size", "shown"),
    [(0, "0 B"), (16384, "16 KiB"), (2018634629, "1.88 GiB"), (1000 << 20, "1000 MiB")],
)
def test_sizes_as_people_read_them(size, shown):
    assert format_size(size) == shown


@pytest.mark.parametrize("typed", ["5%, 1 KiB", "1KiB,5 %", ("5%", 1024)])
def test_a_tolerance_is_relative_and_absolute(typed):
    assert parse_tolerance(typed) == Tolerance(1024, 0.05)


@pytest.mark.parametrize("typed", ["5%, 6%", "1,5%", "1,000 KiB", 0.05])
def test_an_ambiguous_tolerance_is_refused(typed):
    with pytest.raises(MemprofileError):
        parse_tolerance(typed)
