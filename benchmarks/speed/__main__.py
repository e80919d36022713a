"""Prints each cost beside its target: python -m benchmarks.speed [PART ...]."""

import argparse
import multiprocessing
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.speed.rows import rows_of

PARTS = ("forward", "idle", "scaling", "engine")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print(f"On a virtual device, with {len(os.sched_getaffinity(0))} {platform.machine()} cores.\n")
    print("| what | measured | target |\n| --- | --- | --- |", flush=True)
    rows = []
    for part in parts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            rows += (measured := fresh.submit(rows_of, part).result())
        print(*measured, sep="\n", flush=True)
    return int(any(row.missed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
