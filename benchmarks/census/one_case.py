"""A pytest plugin that keeps one parameter set: the first whose models are all at hand."""

import re
from pathlib import Path

import pytest


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    models = Path(config.getoption("memprofile_models"))

    def lacks_model(item: pytest.Item) -> bool:
        parameters = repr(getattr(getattr(item, "callspec", None), "params", ""))
        named = re.findall(r"'(\w[\w.-]*/\w[\w.-]*)'", parameters)
        return not all((models / name).is_dir() for name in named)

    items[:] = sorted(items, key=lacks_model)[:1]
