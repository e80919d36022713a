"""The releases that the tests hold every patch and every probed method against."""

from collections.abc import Iterator, Mapping

from packaging.version import InvalidVersion, Version

RELEASES = {
    "vllm": (
        *("0.23.0", "0.27.1", "0.28.0", "0.29.0", "0.30.0"),
        *("0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0"),
    ),
    "vllm-ascend": ("0.23.0", "0.35.0rc1"),
}
NEWEST = {name: releases[-1] for name, releases in RELEASES.items()} | {"torch-npu": "2.13.0"}


def newer_than_tested(installed: Mapping[str, str]) -> Iterator[str]:
    for name, newest in NEWEST.items():
        try:
            if Version(installed.get(name, "0")).release > Version(newest).release:
                yield f"{name} {installed[name]} is newer than any tested ({newest})"
        except InvalidVersion:
            yield f"{name} {installed[name]} is not a release that was tested"
