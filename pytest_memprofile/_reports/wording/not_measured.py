"""Why a check has no verdict."""

from pytest_memprofile._checks import MeasuringError, OlderBaseline
from pytest_memprofile._checks.case import Case, Finding, Why
from pytest_memprofile._data.rates import MIN_REPEATS
from pytest_memprofile._data.steps import gaps_in
from pytest_memprofile._data.trends import MIN_LAYERS, MIN_REQUEST_SAMPLES
from pytest_memprofile._reports.wording.evidence import some
from pytest_memprofile._reports.wording.text import Text, words

REASONS = {
    Why.TURNED_OFF: "turned off",
    Why.UNFINISHED: "start-up did not finish",
    Why.JUDGED_EARLIER: "start-up was judged with the first test that used this engine",
    Why.NOT_YET_RECORDED: "its baseline is older than this check; an update records it",
    Why.NO_BASELINE: "there is no baseline",
    Why.OLDER_REPORT: "the report is older than this check",
    Why.NOT_LOADED: "the instance was not loaded under the gate",
    Why.NO_CACHING_ALLOCATOR: "the generic device has no caching allocator, so nothing fragments",
    Why.NO_FRACTION: "the instance was given no fraction",
    Why.NO_PROFILE_RUN: "the instance has no profile run",
    Why.NOT_SIZED: "the instance did not size a KV cache from a profile run",
    Why.NO_KV_CACHE: "the instance has no KV cache",
    Why.KV_CACHE_NOT_MADE: "the engine made no KV cache",
    Why.KV_CACHE_STATED: "the size of the KV cache was stated, so the engine has no budget",
    Why.NO_REQUEST: "the test made no request",
    Why.TOO_FEW_REQUESTS: (
        f"it takes {MIN_REQUEST_SAMPLES} requests, or {MIN_REPEATS} sleeps or weight updates"
    ),
    Why.NO_LAYERS: f"no run of {MIN_LAYERS} or more like layers was called",
    Why.NO_WORKLOAD: "the instance was not taken to its limits; see docs/limits.md",
    Why.WORKLOAD_DUE: "the engine is taken to its limits as it ends",
    Why.JUDGED_WITH_RANK_0: "judged with rank 0",
    Why.HOST_NOT_COUNTED: "its host memory was not counted",
    Why.ALONE_ON_DEVICE: "nothing else of the test's was on the device with it",
    Why.ONE_DEVICE: "only one device is visible",
    Why.NOT_CLOSED: "the test did not close the instance",
    Why.NOT_PUT_TO_SLEEP: "the test did not put the instance to sleep",
}


@words.register
def _reason(why: Why, _: Finding, case: Case) -> Text:
    profile = case.profile
    if why is Why.LOADER_SKIPPED and profile.loader:
        return Text(
            f"the model's own load_weights did not run: {profile.loader.skipped}; "
            "the rest of loading is within its baseline"
        )
    if why is Why.COMPILED_LAYERS:
        return Text(f"{some(profile.compiled_stacks)} ran inside a compiled graph")
    if why is Why.WORKLOAD_LEFT_OUT and profile.workload:
        gap = next(iter(gaps_in(profile.workload).values()), "no step ran")
        return Text(f"the engine could not be taken to its limits: {gap}")
    return Text(REASONS[why])


@words.register
def _older_baseline(older: OlderBaseline, _: Finding, __: Case) -> Text:
    return Text(f"{', '.join(older.lacks)}: {REASONS[Why.NOT_YET_RECORDED]}")


@words.register
def _error(error: MeasuringError, _: Finding, __: Case) -> Text:
    return Text(error.text)
