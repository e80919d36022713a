"""docs/patches.md, from the inventory."""

from itertools import groupby

from pytest_memprofile._engines.vllm import releases
from pytest_memprofile._patch_inventory import inventory
from tests.project import ROOT

PAGE = ROOT / "docs/patches.md"

_INTRODUCTION = """\
# Patches

What the gate replaces in other libraries, and why. A run that is not gated has none of them. A
report names those that applied and can change what is allocated on the device; they are in bold
here. A patch whose target has moved fails the test with its name, and `make test-releases`
holds those in vLLM and vllm-ascend against each supported release.

`make docs` writes this page from [`patches.toml`](../pytest_memprofile/patches.toml)."""
_PROBED = """\
## Probed names

The probe wraps these on each of vLLM's workers, and changes nothing that they do.

| for | methods |
| --- | --- |"""
_ELSEWHERE = """\
The meter also wraps the allocator's functions that read or reset its peaks, so that the engine
sees the peaks that it would without the gate.
[The virtual NPU](virtual-npu.md#what-it-changes-in-an-engine) and
[the generic device](architecture.md#the-virtual-device) change some settings and supply some
modules."""


def _names(names):
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _row(group):
    name = f"**{group.name}**" if group.can_change_allocation else group.name
    targets = _names(target.partition(":")[2] for target in group.targets)
    packages = ", ".join(dict.fromkeys(t.split(":")[0].split(".")[0] for t in group.targets))
    return f"| {name} | {group.reason} | {packages}: {targets} |"


def page(_folder):
    parts = [_INTRODUCTION]
    for when, groups in groupby(inventory(), lambda group: group.when):
        rows = ["| patch | reason | targets |", "| --- | --- | --- |", *map(_row, groups)]
        parts += [f"## {when}", "\n".join(rows)]
    probed = (f"| {purpose} | {_names(names)} |" for purpose, names in releases.PROBED.items())
    return "\n\n".join([*parts, "\n".join([_PROBED, *probed]), _ELSEWHERE]) + "\n"
