import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--with-bugs", action="store_true", help="put the two original bugs back into vLLM"
    )


@pytest.fixture
def with_bugs(request):
    return request.config.getoption("with_bugs", False)
