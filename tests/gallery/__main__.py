"""Check the checks: python -m tests.gallery [--without-vllm] [--soak]."""

import argparse
import contextlib
import io
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.gallery import scoring, soak
from tests.gallery.exhibit import EXHIBITS
from tests.project import Project


def score(project, room):
    with contextlib.redirect_stdout(io.StringIO()):
        showing = scoring.show(project, room)
    for name in scoring.names_in(room):
        check = EXHIBITS[name][0]
        results = ["caught" if showing.caught(name) else "missed"] if check else []
        results += ["false alarm"] if showing.false_alarm(name) else []
        yield results, check or "none may fire", f"{room}: {name[5:].replace('_', ' ')}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-vllm", action="store_true", help="only the plain-torch exhibits")
    parser.add_argument("--soak", action="store_true", help="repeat the healthy twins under load")
    options = parser.parse_args()
    rooms = ["torch"] if options.without_vllm else ["torch", "vllm"]
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        if options.soak:
            return soak.main(project, rooms)
        print("On a virtual device:")
        totals = Counter()
        for room in filter(None, [*rooms, scoring.vendor_room()]):
            for results, check, title in score(project, room):
                totals.update(results)
                print(f"  {', '.join(results) or 'quiet':<12} {check:<19} {title}", flush=True)
    caught, missed, false_alarms = (totals[name] for name in ("caught", "missed", "false alarm"))
    print(f"caught {caught}, missed {missed}, false alarms {false_alarms}")
    return int(bool(missed or false_alarms))


sys.exit(main())
