"""The compiled extension that a checkout of vllm-ascend runs with: the user's, or a release's."""

import contextlib
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from pytest_memprofile._compiler import cache_folder, fingerprint
from pytest_memprofile._engines.vllm.ascend.checkout import EXTENSION, built_files
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions.pins import PinError, Pins, pins_of_release
from pytest_memprofile._revisions.programs import ProgramError, run_uv

_ASK_AGAIN_SECONDS = 24 * 3600  # whether there is a newer wheel
_SCHEMA = re.compile(rb"(?<=\0)(\w+)(\([^\0]*\))\s*->")
_CALL = re.compile(rb"_C_ascend\.(\w+)")
_LAYOUT = re.compile(rb'[\s"]')  # of a schema that C++ source spreads over several strings

# vllm-ascend has wheels for these two.
PYTHON = sys.executable if sys.version_info[:2] in ((3, 11), (3, 12)) else ">=3.11,<3.13"


@dataclass(frozen=True)
class Extension:
    release: str | None  # that it is borrowed from
    files: list[Path]


def own_extension(folder: Path) -> Extension:
    return Extension(None, _files_in(folder))


def borrowed_extension(checkout: Path, pins: Pins) -> Extension:
    """Of the wheels around the pinned vLLM's number, the one that best has what the code calls."""
    torch, nearby = pins.version_of("torch"), _nearby_wheels(pins.vllm)
    built_for = {wheel.version: pins_of_release(wheel).version_of("torch") for wheel in nearby}
    candidates = [
        Extension(wheel.version, _files_in(Path(str(wheel.locate_file("")))))
        for wheel in nearby
        if built_for[wheel.version] == torch
    ]
    if not candidates:
        seen = "".join(f"; {release} is for torch {its}" for release, its in built_for.items())
        raise PinError(
            f"mismatch: this checkout pins torch {torch}, and no nearby wheel of vllm-ascend is "
            f"built for that{seen}; build the extension, and name its folder with --extension"
        )
    called = set(_CALL.findall(_joined(checkout.glob("vllm_ascend/**/*.py"))))
    declared = _LAYOUT.sub(b"", _joined(checkout.glob("csrc/*.cpp")))

    def fit(extension: Extension) -> int:
        """An operator counts once for its name, and again if its arguments are the checkout's."""
        binary = _joined(file for file in extension.files if file.match(EXTENSION))
        schemas = ((name, _LAYOUT.sub(b"", name + rest)) for name, rest in _SCHEMA.findall(binary))
        return sum(1 + (schema in declared) for name, schema in set(schemas) if name in called)

    return max(candidates, key=fit)


def download(versions: str, target: Path, *options: str) -> metadata.Distribution:
    alone = ("--no-deps", "--only-binary=:all:", "--prerelease=allow", "--upgrade", *options)
    wanted = f"vllm-ascend{versions}"
    where = ("--python", PYTHON, "--target", target)
    run_uv("pip", "install", *where, *alone, wanted, doing=f"download a wheel of {wanted}")
    return _wheel_in(target)


def _nearby_wheels(vllm: str) -> list[metadata.Distribution]:
    """Nearest first: the newest up to that number, the release before it, and the first after."""
    folder = cache_folder() / "extensions" / fingerprint((), vllm, sys.version_info[:2])
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _download_nearby(vllm, folder)
        elif time.time() - folder.stat().st_mtime > _ASK_AGAIN_SECONDS:
            folder.touch()
            with contextlib.suppress(MemprofileError):  # with no network, these will do
                _download_nearby(vllm, folder)
    return list(map(_wheel_in, sorted(folder.iterdir())))


def _download_nearby(vllm: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        wheels = Path(scratch, "wheels")
        wheels.mkdir()

        def version_of(name: str, versions: str, *options: str) -> str | None:
            try:
                return download(versions, wheels / name, *options).version
            except ProgramError:  # there is no such wheel
                shutil.rmtree(wheels / name, ignore_errors=True)
                return None

        if nearest := version_of("1", f"<={vllm}"):
            version_of("2", f"<{re.sub('[a-z].*', '', nearest).rstrip('.')}")
        version_of("3", f">{vllm}", "--resolution=lowest")
        if not any(wheels.iterdir()):
            download("", wheels / "1")  # raises, with the cause
        shutil.rmtree(folder, ignore_errors=True)
        wheels.rename(folder)


def _wheel_in(folder: Path) -> metadata.Distribution:
    return next(iter(metadata.distributions(name="vllm-ascend", path=[str(folder)])))


def _files_in(folder: Path) -> list[Path]:
    for package in (folder, folder / "vllm_ascend"):
        if any(package.glob(EXTENSION)):
            return built_files(package)
    raise MemprofileError(f"{folder} holds no {EXTENSION}; name the folder that it was built in")


def _joined(files: Iterator[Path]) -> bytes:
    return b"\n".join(file.read_bytes() for file in files)
