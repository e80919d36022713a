"""`memprofile diff --across-devices`: how far a simulation is from a real device."""

import dataclasses
from collections.abc import Iterator

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Report
from pytest_memprofile._data.sizes import format_change, format_size
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line

_FIGURES = {
    "weights": "weights_bytes",
    "activation": "activation_bytes",
    "KV cache": "kv_cache_bytes",
    "graphs": "graph_bytes",
    "outside torch": "outside_torch_bytes",
    "fragmentation": "fragmentation_bytes",
    "peak": "peak_bytes",
}


@dataclasses.dataclass(frozen=True)
class _Pair:
    simulated: int
    real: int

    @property
    def share(self) -> str:
        return f"{self.simulated / self.real - 1:+.1%}" if self.real else ""


def error_table(virtual: Report, hardware: Report, *, differing: bool = False) -> Iterator[str]:
    """Instances are matched by test and name, whatever their devices."""
    simulated, real = _instances(virtual), _instances(hardware)
    if not (shared := sorted(simulated.keys() & real.keys())):
        raise MemprofileError("the two reports have no instance of the same test in common")
    for key in shared:
        ours, theirs = simulated[key], real[key]
        pairs = [(n, p) for n, p in _pairs(ours, theirs) if p.simulated != p.real or not differing]
        if differing and not pairs:
            yield log_line(f"{', '.join(key)}: the same")
            continue
        yield log_line(", ".join(key))
        yield log_line(f"  {ours.device} against {theirs.device}")
        for name, pair in pairs:
            sizes = f"{format_size(pair.simulated):>10}{format_size(pair.real):>11}"
            error = f"{format_change(pair.simulated - pair.real):>11}{pair.share:>9}"
            yield log_line(f"    {name:<15}{sizes}{error}".rstrip())
    if unmatched := len(simulated.keys() ^ real.keys()):
        yield f"Left out, as only one report has them: {unmatched}"
    if any(real[key].device_info.mode != "hardware" for key in shared):
        yield "The second report is not from a real device, so this is not the simulation's error."


def _instances(report: Report) -> dict[tuple[str, str], Profile]:
    return {
        (test.id, profile.key): profile
        for test in report.tests
        for profile in test.instances
        if not profile.raised and not profile.errors
    }


def _pairs(simulated: Profile, real: Profile) -> Iterator[tuple[str, _Pair]]:
    for name, field in _FIGURES.items():
        ours, theirs = getattr(simulated, field), getattr(real, field)
        if ours is not None and theirs is not None and (ours or theirs):
            yield name, _Pair(ours, theirs)
    growth = {(stack.path, stack.phase): stack.growth_bytes_per_layer for stack in real.stacks}
    for stack in simulated.stacks:
        theirs = growth.get((stack.path, stack.phase))
        if theirs is not None and (theirs or stack.growth_bytes_per_layer):
            yield f"{stack.path} in {stack.phase}", _Pair(stack.growth_bytes_per_layer, theirs)
