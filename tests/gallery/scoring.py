"""Runs exhibits healthy and faulty under real pytest, and scores what the gate said."""

import importlib
from dataclasses import dataclass

from tests.gallery.exhibit import DEVICE, EXHIBITS, FAULTS_VARIABLE
from tests.project import Run


@dataclass
class Showing:
    recorded: Run
    healthy: Run
    faulty: Run

    def alarms(self, run, name):
        """The (check, instance) pairs that failed or warned."""
        return {
            (v["check"], f"{v['instance']} (rank {v['rank']})" if v["rank"] else v["instance"])
            for v in run.test(name)["verdicts"]
            if v["status"] in ("fail", "error", "warn")
        }

    def caught(self, name):
        """By the right check, with no other instance blamed."""
        check, culprit = EXHIBITS[name]
        alarms = self.alarms(self.faulty, name)
        blamed = {instance for _, instance in alarms}
        failed = self.faulty.test(name)["outcome"] == "failed"
        return failed and (check, culprit) in alarms and blamed == {culprit}

    def false_alarm(self, name):
        runs = [self.recorded, self.healthy, *([self.faulty] if EXHIBITS[name][0] is None else [])]
        return any(self.alarms(run, name) or run.test(name)["outcome"] != "passed" for run in runs)


def names_in(room):
    module = importlib.import_module(f"tests.gallery.exhibits_{room}")
    return [name for name in vars(module) if name in EXHIBITS]


def hang(project, room):
    """Put a room's exhibits in the project, and record their healthy baselines."""
    project.write(f"test_{room}.py", f"from tests.gallery.exhibits_{room} import *\n")
    return project.update(f"test_{room}.py", device=DEVICE)


def show(project, room):
    recorded = hang(project, room)
    healthy = project.gate(f"test_{room}.py", device=DEVICE)
    faulty = project.gate(f"test_{room}.py", device=DEVICE, env={FAULTS_VARIABLE: "1"})
    return Showing(recorded, healthy, faulty)
