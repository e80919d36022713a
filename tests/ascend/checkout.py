"""A copy of the installed vllm-ascend, changed as a pull request would change it."""

import importlib.metadata
import shutil
from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    """Puts `new` in place of the first `old` that follows `within`. `{}` stands for the old."""

    file: str
    old: str
    new: str
    within: str = ""


def check_out(folder, *edits):
    """Gives the lines that the edits wrote, each as `path:number`."""
    installed = importlib.metadata.distribution("vllm-ascend").locate_file("vllm_ascend")
    package = folder / "vllm_ascend"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(installed, package)
    written = set()
    for edit in edits:
        source = (package / edit.file).read_text(encoding="utf-8")
        scope = source.find(edit.within)
        start = source.find(edit.old, scope)
        if min(scope, start) < 0:
            raise LookupError(f"this release's {edit.file} has no {edit.old!r}; update the edit")
        indent = source[source.rfind("\n", 0, start) + 1 : start]
        indent = indent[: len(indent) - len(indent.lstrip())]
        new = edit.new.replace("\n", f"\n{indent}").replace("{}", edit.old)
        changed = source[:start] + new + source[start + len(edit.old) :]
        (package / edit.file).write_text(changed, encoding="utf-8")
        first = source.count("\n", 0, start) + 1
        for number, line in enumerate(new.splitlines(), first):
            if line.strip() != edit.old:
                written.add(f"vllm_ascend/{edit.file}:{number}")
    return written
