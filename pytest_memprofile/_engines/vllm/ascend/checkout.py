"""Lets a checkout of vllm-ascend run with no build, on the installed release's compiled parts."""

from importlib import metadata
from pathlib import Path
from typing import Any

from pytest_memprofile._compiler import cached, fingerprint
from pytest_memprofile._simulation.refusals import add_note

_EXTENSION = "vllm_ascend_C*.so"


def borrow_extension(package: Any) -> None:
    if any(Path(package.__path__[0]).glob(_EXTENSION)):
        return
    for release in metadata.distributions(name="vllm-ascend"):
        installed = Path(str(release.locate_file("vllm_ascend")))
        if any(installed.glob(_EXTENSION)):
            package.__path__.append(str(_links_to(installed)))
            add_note(
                f"this checkout of vllm-ascend has no compiled extension, so that of the "
                f"installed {release.version} ran; changes under csrc/ are not measured"
            )
            return


def _links_to(installed: Path) -> Path:
    """Only what a build makes, so that a module which the checkout has deleted stays deleted."""
    built = sorted([*installed.glob("*.so"), *installed.glob("_version.py")])

    def link(folder: Path) -> None:
        folder.mkdir()
        for file in built:
            (folder / file.name).symlink_to(file)

    return cached(f"extension-{fingerprint((), built)}", link)
