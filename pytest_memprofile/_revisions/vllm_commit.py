"""The commit of vLLM that a checkout pins, taken from the user's clone with no build."""

import re
import sys
from pathlib import Path

from packaging.version import Version

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions.git import Repository, Revision
from pytest_memprofile._revisions.pins import COMMIT_PIN, PinError, Pins, read_requirements
from pytest_memprofile._revisions.wheels import files_of, write_wheel

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def pinned_vllm(pins: Pins, clone: Path) -> Revision:
    if not (clone / "vllm/__init__.py").is_file():
        raise MemprofileError(f"{clone} has no vllm package; name the root of a clone of vLLM")
    if not re.fullmatch(r"[0-9a-f]{7,64}", pins.vllm_commit or ""):
        raise PinError(f"--vllm takes the commit in a checkout's {COMMIT_PIN}, and there is none")
    repository = Repository(clone)
    try:
        return repository.revision(str(pins.vllm_commit))
    except MemprofileError:
        raise PinError(
            f"mismatch: the checkout pins vLLM's commit {pins.vllm_commit}, which {clone} lacks; "
            f"run `git fetch origin {pins.vllm_commit}` there"
        ) from None


def vllm_wheel(pins: Pins, clone: Path, scratch: Path) -> Path:
    """Its Python code alone, which is all that vllm-ascend's own images install."""
    revision, source = pinned_vllm(pins, clone), scratch / "vllm"
    Repository(clone).export(revision, source)
    # vllm-ascend tells vLLM's main branch by a number that is not the release's.
    major, minor, micro = (*Version(pins.vllm).release, 0, 0)[:3]
    numbers = (major, minor, micro + 1, "dev0", f"g{revision.commit[:9]}")
    version = "{}.{}.{}.{}+{}".format(*numbers)
    project = tomllib.loads((source / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = {"console_scripts": project.get("scripts", {}), **project.get("entry-points", {})}
    numbered = f"__version__ = {version!r}\n__version_tuple__ = {numbers!r}\n"
    return write_wheel(
        scratch,
        "vllm",
        version,
        {**files_of(source / "vllm"), "vllm/_version.py": numbered},
        requires=map(str, read_requirements(source / "requirements/common.txt")),
        entry_points={g: [f"{n} = {to}" for n, to in each.items()] for g, each in groups.items()},
    )
