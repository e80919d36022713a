"""A stand-in for GitHub's runner: enough of it to run our own `run` steps in bash."""

import os
import re
import subprocess
from pathlib import Path

import yaml

GITHUB = Path(__file__).parents[2] / ".github"
ACTION = GITHUB / "actions/memprofile"
_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}")


def load(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


class Job:
    def __init__(self, workspace, temp, env=None):
        temp.mkdir(exist_ok=True)
        self.workspace, self.temp = workspace, temp
        self.context = {"!cancelled()": True, "github.token": "stand-in"}
        self.env = {**os.environ, "RUNNER_TEMP": str(temp), **(env or {})}
        self.status = 0
        self.log = self.summary = ""
        self.used = []  # the inputs of each other action, which is not run

    def run_action(self, **inputs):
        action = load(ACTION / "action.yml")
        given = {name.replace("_", "-"): value for name, value in inputs.items()}
        assert given.keys() <= action["inputs"].keys()
        for name, declared in action["inputs"].items():
            self.context[f"inputs.{name}"] = given.get(name, declared.get("default", ""))
        self.env["GITHUB_ACTION_PATH"] = str(ACTION)
        return self.run_steps(action["runs"]["steps"])

    def run_steps(self, steps):
        for step in steps:
            condition = _EXPRESSION.sub(r"\1", step.get("if", ""))
            if self.status and "!cancelled()" not in condition:
                continue
            if condition and not all(map(self._holds, condition.split("&&"))):
                continue
            if "uses" in step:
                self.used.append(self._expand_all(step["with"]))
            else:
                self._run(step)
        return self

    def _run(self, step):
        assert step["shell"] == "bash"
        output, summary = self.temp / "step-output", self.temp / "step-summary"
        output.write_text("")
        summary.write_text("")
        files = {"GITHUB_OUTPUT": str(output), "GITHUB_STEP_SUMMARY": str(summary)}
        result = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", self._expand(step["run"])],
            cwd=self.workspace / self._expand(step.get("working-directory", ".")),
            env=self.env | files | self._expand_all(step.get("env", {})),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        self.status = self.status or result.returncode
        self.log += result.stdout
        self.summary += summary.read_text(encoding="utf-8")
        for line in output.read_text().splitlines():
            name, _, value = line.partition("=")
            self.context[f"steps.{step['id']}.outputs.{name}"] = value

    def _holds(self, term):
        name, equals, literal = map(str.strip, term.partition("=="))
        return self._value(name) == literal.strip("'") if equals else self._value(name)

    def _value(self, name):
        return self.context.get(name, "") if name.startswith("steps.") else self.context[name]

    def _expand(self, text):
        return _EXPRESSION.sub(lambda match: self._value(match[1].strip()), text)

    def _expand_all(self, values):
        return {name: self._expand(value) for name, value in values.items()}
