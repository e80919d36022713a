"""Ties together the failures of one instance that have one cause."""

from collections.abc import Mapping

from pytest_memprofile._checks.case import Finding
from pytest_memprofile._data.figures import Figures


def symptoms(
    findings: Mapping[str, Finding], now: Figures, stored: Figures | None
) -> dict[str, str]:
    """For each check that fails only as a result of another's failure, that other check."""
    failed = {check: finding for check, finding in findings.items() if finding.status == "fail"}
    sized = (
        {"worst_request": "undercharge"} if {"undercharge", "worst_request"} <= {*failed} else {}
    )
    return sized | _of_steps(failed) | _of_peak(failed, now, stored)


def _of_steps(failed: Mapping[str, Finding]) -> dict[str, str]:
    if not (step := failed.get("step_peak")) or not step.changes:
        return {}
    earlier = (check for check in ("layer_growth", "peak") if check in failed)
    largest = step.changes[0].name
    cause = next((c for c in earlier if any(x.name == largest for x in failed[c].changes)), None)
    causes = {"step_peak": cause} if cause else {}
    worst = failed.get("worst_request")
    if worst and worst.fault and largest in worst.fault.places and not cause:
        causes["worst_request"] = "step_peak"
    return causes


def _of_peak(failed: Mapping[str, Finding], now: Figures, stored: Figures | None) -> dict[str, str]:
    peak = failed.get("peak")
    if stored is None or peak is None or not peak.changes:
        return {}
    rise = sum(change.change_bytes for change in peak.changes)
    # A shrinking cache hides a rise in start-up from `fraction`, so only requests can explain it.
    rises = {
        "kv_floor": (now.startup_peak_bytes or 0) - (stored.startup_peak_bytes or 0),
        "fraction": (now.requests_peak_bytes or 0) - (stored.requests_peak_bytes or 0),
        "profile_covers_run": (now.requests_peak_bytes or 0) - (stored.requests_peak_bytes or 0),
    }
    causes = {
        check: "peak"
        for check, finding in failed.items()
        if check in rises and 0 < _excess(finding) <= rises[check]
    }
    if growth := failed.get("layer_growth"):
        names = {change.name for change in growth.changes if change.line}
        if 2 * sum(c.change_bytes for c in peak.changes if c.name in names) > rise:
            return dict.fromkeys((*causes, "peak"), "layer_growth")
    return causes


def _excess(finding: Finding) -> int:
    if finding.measured is None or finding.allowed is None:
        return 0
    return abs(finding.measured - finding.allowed)
