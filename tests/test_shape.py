"""Imports follow the one-way flow of docs/architecture.md."""

import ast

import pytest

from tests.project import ROOT

PACKAGE = ROOT / "pytest_memprofile"
BASE = {
    "_collector",
    "_compiler",
    "_data",
    "_environment",
    "_errors",
    "_patching",
    "_printable",
    "_private_files",
    "_stored_files",
}
MAY_IMPORT = {
    **{name: set() for name in BASE},
    "_devices": set(),
    "_meters": {"_devices"},
    "_simulation": {"_devices", "_meters"},
    "_processes": {"_devices"},
    "_probe": {"_devices", "_meters", "_processes", "_simulation"},
    "_engines": {"_devices", "_meters", "_probe", "_processes", "_simulation"},
    "_startup": {"_devices", "_engines", "_simulation"},
    "_checks": set(),
    "_baselines": {"_checks"},
    "_reports": set(),
    "_session": {
        "_baselines",
        "_checks",
        "_devices",
        "_engines",
        "_processes",
        "_reports",
        "_simulation",
        "_startup",
    },
    "_cli": {"_baselines", "_checks", "_devices", "_engines", "_meters", "_reports", "_startup"},
    "plugin": {"_session"},
    "__init__": {"_session"},
}
MAY_IMPORT_TORCH = {"_meters", "_simulation", "_probe", "_engines"}


def imports_of(part):
    files = (
        (PACKAGE / part).rglob("*.py") if (PACKAGE / part).is_dir() else [PACKAGE / f"{part}.py"]
    )
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


PARTS = sorted(
    path.stem
    for path in PACKAGE.iterdir()
    if path.suffix == ".py" or (path / "__init__.py").exists()
)


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_what_comes_before_it(part):
    ours = {name.split(".")[1] for name in imports_of(part) if name.startswith(f"{PACKAGE.name}.")}
    assert ours - {part} - BASE - MAY_IMPORT[part] == set()


@pytest.mark.parametrize("part", sorted(set(PARTS) - MAY_IMPORT_TORCH))
def test_nothing_right_of_the_profile_imports_torch(part):
    assert not {name.split(".")[0] for name in imports_of(part)} & {"torch", "vllm", "torch_npu"}
