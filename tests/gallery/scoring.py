"""Runs exhibits healthy and faulty under real pytest, and scores what the gate said."""

import importlib.util
from dataclasses import dataclass

from tests.gallery.exhibit import DEVICE, EXHIBITS, FAULTS_VARIABLE
from tests.project import Run

# Each room's device, and the modules of exhibits that it shows there.
ROOMS = {
    "torch": (DEVICE, ["torch"]),
    "cuda": ("virtual:cuda:2GiBx2", ["torch", "allocator"]),
    "npu": ("virtual:910b3:2GiBx2", ["torch", "allocator"]),
    "gpu": ("cuda", ["torch", "allocator"]),
    "vllm": (DEVICE, ["vllm"]),
}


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


def _modules_of(room):
    return [f"tests.gallery.exhibits_{name}" for name in ROOMS[room][1]]


def names_in(room):
    modules = map(importlib.import_module, _modules_of(room))
    return [name for module in modules for name in vars(module) if name in EXHIBITS]


def hang(project, room):
    """Put a room's exhibits in the project, and record their healthy baselines."""
    project.write(f"test_{room}.py", "".join(f"from {m} import *\n" for m in _modules_of(room)))
    return gate(project, room, "--memprofile-update")


def gate(project, room, *args, **options):
    return project.gate(f"test_{room}.py", *args, device=ROOMS[room][0], **options)


def show(project, room):
    recorded, healthy = hang(project, room), gate(project, room)
    return Showing(recorded, healthy, gate(project, room, env={FAULTS_VARIABLE: "1"}))


def vendor_room():
    """The room whose allocator this environment has, if any."""
    if importlib.util.find_spec("torch_npu"):
        return "npu"
    return "cuda" if importlib.import_module("torch").version.cuda else None
