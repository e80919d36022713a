import pytest

from tests import full_size


@pytest.fixture
def start(memprofile):
    def start(model, **arguments):
        folder = full_size.folder_of(model)
        return memprofile.vllm(folder, name="engine", process="separate", **arguments)

    return start
