"""How pytest is started on a copy of a revision, and a digest of what else decides its figures."""

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_memprofile._compiler import cache_folder, fingerprint
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions import run_cache
from pytest_memprofile._revisions.arguments import Paths, names_hardware
from pytest_memprofile._revisions.environments import Choices, cached_environment
from pytest_memprofile._revisions.pins import is_vllm_ascend
from pytest_memprofile._revisions.programs import run_program
from pytest_memprofile._revisions.venvs import Say
from pytest_memprofile._revisions.vllm_checkout import borrow_build, is_built, is_vllm
from pytest_memprofile._revisions.wheels import files_of

_DESCRIBE = """import importlib.util, json, sys
plugin = importlib.util.find_spec("pytest_memprofile")
print(json.dumps([sys.version, sys.path[1:], plugin and plugin.submodule_search_locations[0]]))"""


@dataclass(frozen=True)
class Options:
    pytest_arguments: Sequence[str]
    choices: Choices
    python: Path | None
    all_tests: bool
    timeout: float | None


@dataclass(frozen=True)
class Invocation:
    python: Path
    words: list[str]
    cwd: Path
    env: dict[str, str]
    digest: str
    notes: tuple[str, ...]


def prepare(paths: Paths, options: Options, old_names: Mapping[str, str], say: Say) -> Invocation:
    env, built, copy = dict(os.environ), [], paths.copy
    python = options.python or Path(sys.executable)
    notes, choices = [], options.choices
    is_ours_to_make = not (options.python or names_hardware(options.pytest_arguments))
    if is_ours_to_make and is_vllm_ascend(copy):
        python = cached_environment(copy, choices, say)
    elif is_ours_to_make and is_vllm(copy) and not is_built(paths.root):
        if choices != Choices(choices.packages):
            raise MemprofileError("--vllm and --extension are for vllm-ascend; leave them out")
        python, release = borrow_build(copy, choices.packages, say)
        notes.append(
            f"this checkout of vLLM has no compiled extension, so that of the wheel of {release} "
            "ran; changes under csrc/ are not measured"
        )
    elif choices != Choices():
        raise MemprofileError(
            "--with, --vllm and --extension are for the environments that are made for "
            f"vllm-ascend and vLLM, and these tests run in {python}; install what they need there"
        )
    else:
        built = _copy_build_outputs(paths)
    if python.is_relative_to(cache_folder()):
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles all of torch
    if (python.parent.parent / "pyvenv.cfg").is_file():  # a test may run `vllm serve`
        env["PATH"] = os.pathsep.join([str(python.parent), env.get("PATH", os.defpath)])
    described = run_program(python, "-c", _DESCRIBE, cwd=Path("/"), doing=f"start {python}")
    version, path, plugin = json.loads(described.splitlines()[-1])
    if not plugin:
        raise MemprofileError(f"{python} does not have pytest-memprofile; install it there")
    # The copy goes first, also in place of each folder that an editable install has added.
    given = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    editable = (folder for folder in path if paths.in_repository(folder))
    own = (folder for folder in (copy, copy / "src") if folder.is_dir())
    first = (*own, *map(paths.led, (*given, *editable)))
    env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(map(str, first)))
    # Compiling takes memory, so each revision compiles afresh.
    env["VLLM_CACHE_ROOT"] = str(vllm_cache := copy.with_name(".vllm"))
    shutil.rmtree(vllm_cache / "torch_compile_cache", ignore_errors=True)
    cwd = paths.led(".") if paths.in_repository(".") else copy
    cwd.mkdir(parents=True, exist_ok=True)

    words, outside = paths.translate(options.pytest_arguments, old_names)
    installed = sorted(each.name for folder in path for each in Path(folder).glob("*-info"))
    inputs = (file for each in (*outside, *built) for file in run_cache.files_under(each))
    digest = fingerprint(
        files_of(Path(plugin)).values(),
        (version, installed, words, run_cache.digests(inputs), cwd),
        run_cache.lasting_variables(env),
    )
    names = [file.name for file in built if file.suffix == ".so"]
    notes += [f"each revision ran the work tree's build of {', '.join(names)}"] if names else []
    return Invocation(python, words, cwd, env, digest, tuple(notes))


def _copy_build_outputs(paths: Paths) -> list[Path]:
    """Git lacks what a build has put into a package. Links would let a test write to them."""
    copied = []
    for path in sorted(paths.ignored):
        source, target = paths.root / path, paths.copy / path
        in_package = any((paths.copy / each / "__init__.py").exists() for each in path.parents[:-1])
        is_cache = path.name.startswith(".") or path.name == "__pycache__"
        if in_package and not is_cache and target.parent.is_dir() and source.exists():
            if source.is_dir():
                shutil.copytree(source, target, dirs_exist_ok=True, ignore_dangling_symlinks=True)
            elif not os.path.lexists(target):
                shutil.copy2(source, target)
            copied.append(source)
    return copied
