"""A copy of the installed vllm-ascend or vLLM, changed as a pull request would change it."""

import importlib.metadata
import os
import shutil
from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    """Puts `new` in place of the first `old` that follows `within`. `{}` stands for the old."""

    file: str
    old: str
    new: str
    within: str = ""
    package: str = "vllm_ascend"


def _copy(source, target):
    """vLLM's compiled kernels take gigabytes."""
    is_kernels = source.endswith(".so") and "vllm_ascend" not in source
    (os.symlink if is_kernels else shutil.copy2)(source, target)


def check_out(folder, *edits):
    """Gives the lines that the edits wrote, each as `path:number`."""
    for name in {"vllm_ascend", *(edit.package for edit in edits)}:
        shutil.rmtree(folder / name, ignore_errors=True)
        installed = importlib.metadata.distribution(name).locate_file(name)
        shutil.copytree(installed, folder / name, copy_function=_copy)
    written = set()
    for edit in edits:
        package = folder / edit.package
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
                written.add(f"{edit.package}/{edit.file}:{number}")
    return written
