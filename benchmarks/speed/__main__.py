"""Prints each cost with its interval and its target: python -m benchmarks.speed [PART ...]."""

import argparse
import multiprocessing
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.speed.rows import HEADING, exit_status, rows_of

PARTS = ("forward", "drivers", "idle", "scaling", "engine")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print(f"On virtual devices, with {len(os.sched_getaffinity(0))} {platform.machine()} cores.\n")
    print(HEADING, flush=True)
    rows = []
    for part in parts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            rows += (measured := fresh.submit(rows_of, part).result())
        print(*measured, sep="\n", flush=True)
    return exit_status(rows)


if __name__ == "__main__":
    sys.exit(main())
