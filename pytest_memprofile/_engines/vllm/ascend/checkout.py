"""Lets a checkout of vllm-ascend run with no build, on the installed release's compiled parts."""

import contextlib
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from pytest_memprofile._compiler import cached, fingerprint
from pytest_memprofile._data.report import MISSING_OPERATOR
from pytest_memprofile._patching import Function, wrapping
from pytest_memprofile._simulation.refusals import add_note, refuse

EXTENSION = "vllm_ascend_C*.so"
EXTENSION_MODULE = "vllm_ascend.vllm_ascend_C"
RELEASE_PIN = ".github/vllm-release-tag.commit"


def built_files(package: Path) -> list[Path]:
    return sorted([*package.glob("*.so"), *package.glob("_version.py")])


def borrow_extension(package: Any) -> None:
    if any(Path(package.__path__[0]).glob(EXTENSION)):
        return
    for release in metadata.distributions(name="vllm-ascend"):
        installed = Path(str(release.locate_file("vllm_ascend")))
        if any(installed.glob(EXTENSION)):
            package.__path__.append(str(_links_to(installed)))
            add_note(
                f"this checkout of vllm-ascend has no compiled extension, so that of the "
                f"installed {release.version} ran; changes under csrc/ are not measured"
            )
            return


def release_for(checkout: Path, pinned: Version) -> Version:
    """Code that can ask which vLLM it runs on, and never does, is for vLLM's main branch alone."""
    can_ask = False
    for file in checkout.glob("vllm_ascend/**/*.py"):
        for definition in re.findall(rb"(def )?vllm_version_is\(", file.read_bytes()):
            if not definition:
                return pinned
            can_ask = True
    return Version(f"{pinned.major}.{pinned.minor + 1}.0") if can_ask else pinned


def note_mismatch(package: Any) -> None:
    checkout = Path(package.__path__[0]).parent
    with contextlib.suppress(OSError, InvalidVersion, metadata.PackageNotFoundError):
        pinned = release_for(checkout, Version((checkout / RELEASE_PIN).read_text().strip()))
        installed = Version(metadata.version("vllm"))
        # A development build is of vLLM's main branch, which a checkout pins too.
        if not installed.is_devrelease and installed.release != pinned.release:
            add_note(
                f"mismatch: this checkout of vllm-ascend pins vLLM {pinned}, and {installed} is "
                f"installed; run `memprofile setup {checkout} --venv DIR`"
            )


@wrapping("importlib.machinery", "ExtensionFileLoader.create_module")
def require_extension(load: Function, loader: Any, spec: Any) -> Any:
    """vllm-ascend goes on without one that does not load, and then runs other code."""
    try:
        return load(loader, spec)
    except ImportError as error:
        if loader.name == EXTENSION_MODULE:
            refuse(
                f"mismatch: {MISSING_OPERATOR} does not load ({error}); "
                "build it for the torch and torch-npu that the checkout pins"
            )
        raise


def _links_to(installed: Path) -> Path:
    """Only what a build makes, so that a module which the checkout has deleted stays deleted."""
    built = built_files(installed)

    def link(folder: Path) -> None:
        folder.mkdir()
        for file in built:
            (folder / file.name).symlink_to(file)

    return cached(f"extension-{fingerprint((), built)}", link)
