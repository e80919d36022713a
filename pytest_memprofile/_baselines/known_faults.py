"""The known faults that an update leaves in an entry."""

from collections.abc import Iterable, Sequence

from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.report import Verdict


def faults_to_store(stored: Sequence[Fault], verdicts: Iterable[Verdict]) -> tuple[Fault, ...]:
    """One that this run did not look for stays."""
    faults = {fault.identity: fault for fault in stored}
    for verdict in sorted(verdicts, key=lambda verdict: verdict.status == "known"):
        for fault in verdict.faults:
            if verdict.status == "known":
                faults[fault.identity] = fault
            elif verdict.status == "pass":
                faults.pop(fault.identity, None)
    return tuple(faults[identity] for identity in sorted(faults))
