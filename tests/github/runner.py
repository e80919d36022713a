"""A stand-in for GitHub's runner: enough of it to run our own `run` steps in bash."""

import json
import os
import re
import subprocess
from pathlib import Path

import yaml

GITHUB = Path(__file__).parents[2] / ".github"
ACTION = GITHUB / "actions/memprofile"
COMMENT = GITHUB / "actions/comment"
GIT_ENV = {"GIT_CONFIG_GLOBAL": os.devnull}

_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)
_TOKEN = re.compile(r"'[^']*'|&&|\|\||!(?!=)|\w+(?:\.[\w*-]+)+")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not "}
_FUNCTIONS = {
    "cancelled": lambda: False,
    "contains": lambda items, item: item in items,
    "fromJSON": json.loads,
}


def load(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def git(folder, *arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *map(str, arguments)]
    return subprocess.check_output(command, cwd=folder, env=os.environ | GIT_ENV, text=True).strip()


def evaluate(expression, context):
    """`context` has a value for each dotted name. As on GitHub, any other is empty."""

    def as_python(match):
        token = match[0]
        return token if token[0] == "'" else _OPERATORS.get(token, repr(context.get(token, "")))

    source = _TOKEN.sub(as_python, _EXPRESSION.sub(r"\1", expression))
    return eval(f"({source})", dict(_FUNCTIONS))


def expand(text, context):
    def as_text(match):
        value = evaluate(match[1], context)
        return value if isinstance(value, str) else json.dumps(value)

    return _EXPRESSION.sub(as_text, text)


class Job:
    def __init__(self, workspace, temp, env=None, context=None):
        temp.mkdir(exist_ok=True)
        self.workspace, self.temp = workspace, temp
        self.context = {"github.token": "stand-in", "runner.temp": str(temp), **(context or {})}
        self.env = {**os.environ, **GIT_ENV, "RUNNER_TEMP": str(temp), **(env or {})}
        self.status = 0
        self.log = self.summary = ""
        self.used = {}  # the inputs of each other action, which is not run

    def run_action(self, folder=ACTION, *, without=None, **inputs):
        """`without` names a step to leave out."""
        action = load(folder / "action.yml")
        given = {name.replace("_", "-"): value for name, value in inputs.items()}
        assert given.keys() <= action["inputs"].keys()
        for name, declared in action["inputs"].items():
            self.context[f"inputs.{name}"] = given.get(name, declared.get("default", ""))
        self.env["GITHUB_ACTION_PATH"] = str(folder)
        self.run_steps(step for step in action["runs"]["steps"] if step["name"] != without)
        print(self.log)  # shown if the test fails
        return self

    def run_steps(self, steps):
        for step in steps:
            condition = step.get("if", "")
            if self.status and "!cancelled()" not in condition:
                continue
            if condition and not evaluate(condition, self.context):
                continue
            if "uses" in step:
                name = step["uses"].removeprefix("actions/").partition("@")[0]
                self.used[name] = self._expand_all(step["with"])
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
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=self.workspace / expand(step.get("working-directory", "."), self.context),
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

    def _expand_all(self, values):
        return {name: expand(value, self.context) for name, value in values.items()}
