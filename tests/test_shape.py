"""Imports follow the one-way flow of docs/architecture.md."""

import ast
import graphlib
import importlib
import re

import pytest

from pytest_memprofile._patch_inventory import inventory
from pytest_memprofile._reports.wording.text import words
from tests.project import ROOT

PACKAGE = ROOT / "pytest_memprofile"
BASE = {
    "_collector",
    "_compiler",
    "_data",
    "_environment",
    "_errors",
    "_import_log",
    "_line_log",
    "_own_faults",
    "_patch_inventory",
    "_patching",
    "_printable",
    "_private_files",
    "_stored_files",
}
MAY_IMPORT = {
    **{name: set() for name in BASE},
    "_samples": set(),
    "_devices": set(),
    "_meters": {"_devices"},
    "_simulation": {"_devices", "_meters"},
    "_backends": {"_devices", "_meters", "_simulation"},
    "_processes": {"_devices"},
    "_probe": {"_backends", "_devices", "_meters", "_processes"},
    "_engines": {"_backends", "_devices", "_meters", "_probe", "_processes", "_simulation"},
    "_startup": {"_backends", "_devices", "_engines", "_processes", "_simulation"},
    "_checks": set(),
    "_baselines": {"_checks"},
    "_reports": {"_checks"},
    "_verdicts": {"_checks", "_reports"},
    "_session": {
        "_backends",
        "_baselines",
        "_checks",
        "_devices",
        "_engines",
        "_processes",
        "_reports",
        "_simulation",
        "_startup",
        "_verdicts",
    },
    "_revisions": {"_checks", "_engines", "_reports", "_session", "_verdicts"},
    "_cli": {
        "_backends",
        "_baselines",
        "_checks",
        "_devices",
        "_engines",
        "_meters",
        "_reports",
        "_revisions",
        "_startup",
        "_verdicts",
    },
    "plugin": {"_session"},
    "__init__": {"_engines", "_session"},
}
MAY_IMPORT_TORCH = {"_samples", "_backends", "_meters", "_simulation", "_probe", "_engines"}


# Where a process starts, where vLLM makes our objects by name, and what outlives a run.
MAY_READ_THE_DEVICE = {
    "_devices.spec",
    "_startup",
    "_engines.other",
    "_engines.vllm.hooks",
    "_engines.vllm.platforms",
    "_engines.vllm.cuda.engines",
    "_engines.vllm.generic.platform",
    "_engines.vllm.generic.worker",
    "_simulation.refusals",
}
# Where a name is read, and the table that gives each back end its side of vLLM.
MAY_ASK_THE_KIND = ("_devices.spec", "_backends", "_engines.vllm.platforms")
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def names_in(source, package):
    """What it imports, however late, and the modules of ours that its strings name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{package} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for start, rest in re.findall(rf'"({PACKAGE.name}|{{__package__}})(\.[\w.]+)"', source):
        yield start.format(__package__=package) + rest


def imports_of(module):
    file = FILES[module]
    package = ".".join(file.parent.relative_to(ROOT).parts)
    return set(names_in(file.read_text(encoding="utf-8"), package))


def ours_among(names):
    """A name is a module's, or that of something in a module."""
    ours = (name for name in names if name.startswith(f"{PACKAGE.name}."))
    return {name if name in FILES else name.rpartition(".")[0] for name in ours}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imports_of_part(part):
    return {name for module in FILES if part_of(module) == part for name in imports_of(module)}


PARTS = sorted(set(map(part_of, FILES)))


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_what_comes_before_it(part):
    imported = set(map(part_of, ours_among(imports_of_part(part))))
    assert imported - {part} - BASE - MAY_IMPORT[part] == set()


@pytest.mark.parametrize("part", sorted(set(PARTS) - MAY_IMPORT_TORCH))
def test_nothing_right_of_the_profile_imports_torch(part):
    packages = {name.split(".")[0] for name in imports_of_part(part)}
    assert not packages & {"torch", "vllm", "torch_npu"}


def test_no_import_runs_in_a_circle_or_names_a_missing_module():
    graph = {module: ours_among(imports_of(module)) - {module} for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_an_import_is_seen_in_a_function_and_in_a_string():
    source = 'def f():\n    import a\n    return f"{__package__}.b.C", "pytest_memprofile.d"'
    assert set(names_in(source, "p")) == {"a", "p.b.C", "pytest_memprofile.d"}


def asks_the_kind(source):
    return bool(re.search(r"(spec|device)\.backend\b|\.vendor\b|isinstance\(.*\.backend", source))


def test_only_the_back_ends_ask_which_kind_of_device_it_is():
    asking = (m for m, file in FILES.items() if asks_the_kind(file.read_text(encoding="utf-8")))
    assert [m for m in asking if not m.partition(".")[2].startswith(MAY_ASK_THE_KIND)] == []
    assert asks_the_kind('if self._spec.backend == "npu":')


def test_the_inventory_lists_each_module_that_patches_and_only_what_it_names():
    sources = {m.partition(".")[2]: file.read_text(encoding="utf-8") for m, file in FILES.items()}
    patching = {m for m, text in sources.items() if re.search(r"\b(wrapping|replacing)\(", text)}
    assert {group.module for group in inventory()} == patching - {"_patching"}
    for group in inventory():
        names = (re.split("[.:]", target)[-1] for target in group.targets)
        assert [name for name in names if name not in sources[group.module]] == []


def test_no_check_names_an_engine():
    checks = (file for module, file in FILES.items() if part_of(module) == "_checks")
    assert [
        file.name for file in checks if "vllm" in file.read_text(encoding="utf-8").lower()
    ] == []


def test_no_check_formats_a_size_and_every_finding_has_its_words():
    checks = [module for module in FILES if part_of(module) == "_checks"]
    formatting = {m for m in checks for name in imports_of(m) if ".format_" in name}
    assert formatting == {"pytest_memprofile._checks.changes"}  # a report stores `Change.detail`
    modules = map(importlib.import_module, checks)
    defined = {
        kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type) and kind.__module__ == module.__name__
    }
    assert {kind.__name__ for kind in defined - words.registry.keys()} == {
        "Case",
        "Finding",
        "Result",
    }


def test_the_device_is_passed_in():
    readers = ("active_spec", "spec_from_environment")
    reading = {m for m in FILES for name in imports_of(m) if name.endswith(readers)}
    assert {module.partition(".")[2] for module in reading} <= MAY_READ_THE_DEVICE
