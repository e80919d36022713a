"""Environments in which vllm-ascend runs with no card and no CANN."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from pytest_memprofile._compiler import cache_folder, fingerprint
from pytest_memprofile._engines.vllm.ascend.checkout import EXTENSION, built_files
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions.pins import (
    PinError,
    Pins,
    pins_of_checkout,
    pins_of_release,
)
from pytest_memprofile._revisions.programs import ProgramError, run_program
from pytest_memprofile._revisions.vllm_commit import pinned_vllm, vllm_wheel
from pytest_memprofile._revisions.wheels import PLUGIN, files_of, plugin_wheel, write_wheel

_LEFT_OUT = (
    # These need CANN or an NPU. The virtual NPU stands in for triton-ascend with stock Triton.
    *("arctic-inference", "fastokens", "memcache-hybrid", "memfabric-hybrid"),
    *("mindie-motor-coord", "triton-ascend"),
    # Only a build needs these.
    *("cmake", "pybind11"),
    # CUDA kernels that vLLM's wheel asks for.
    *("fastsafetensors", "flashinfer-cubin", "flashinfer-python", "humming-kernels"),
    *("instanttensor", "nvidia-cudnn-frontend", "nvidia-cutlass-dsl", "pynvvideocodec"),
    *("quack-kernels", "tilelang", "tokenspeed-mla", "torchcodec"),
)
_PYTHONS = SpecifierSet(">=3.11,<3.13")  # for which vllm-ascend has wheels
_STAMP = "memprofile-setup.json"

Say = Callable[[str], None]


@dataclass(frozen=True)
class Choices:
    """What the user adds to a checkout's pins."""

    packages: tuple[str, ...] = ()
    vllm_clone: Path | None = None  # has the pinned commit, which is used in place of the release
    extension: Path | None = None  # holds a compiled extension, used in place of a release's


def set_up(
    venv: Path, checkout: Path | None, release: str | None, choices: Choices, say: Say
) -> None:
    """Have the checkout, or else the release, be what this environment imports."""
    if checkout:
        _install(venv, pins_of_checkout(checkout), choices, say, release=None, editable=True)
        link = next(venv.glob("lib/python*/site-packages")) / "vllm_ascend_checkout.pth"
        link.write_text(f"{checkout.resolve()}\n", encoding="utf-8")
        return
    _make_venv(venv)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        try:
            wheel = _unpack(venv, f"=={release}" if release else "", Path(scratch))
        except ProgramError as error:
            raise MemprofileError(
                f"{error}\nIf that release has only a source archive, unpack it and name its folder"
            ) from None
        _install(venv, pins_of_release(wheel), choices, say, release=wheel.version, editable=True)
    for link in venv.glob("lib/python*/site-packages/vllm_ascend_checkout.pth"):
        link.unlink()


def environment_key(checkout: Path, choices: Choices) -> str:
    return _key(pins_of_checkout(checkout), choices, None)


def cached_environment(checkout: Path, choices: Choices, say: Say) -> Path:
    """The interpreter for this checkout's pins. It finds the checkout by PYTHONPATH alone."""
    venv = cache_folder() / "environments" / environment_key(checkout, choices)
    venv.parent.mkdir(exist_ok=True)
    with FileLock(venv.with_suffix(".lock")):
        _install(venv, pins_of_checkout(checkout), choices, say, release=None, editable=False)
    return venv / "bin/python"


def plugin_fingerprint() -> str:
    return fingerprint(files_of(PLUGIN).values())


def _key(pins: Pins, choices: Choices, release: str | None) -> str:
    commit = pinned_vllm(pins, choices.vllm_clone).commit if choices.vllm_clone else None
    built = _built_files(choices.extension) if choices.extension else ()
    asked = replace(pins, vllm_commit=commit), sorted(choices.packages), release, _LEFT_OUT
    return fingerprint(built, asked, _python())


def _install(
    venv: Path, pins: Pins, choices: Choices, say: Say, *, release: str | None, editable: bool
) -> None:
    """Does nothing where the environment has all this already, and so needs no network."""
    clone = _editable_clone() if editable else None
    wanted = {"pins": _key(pins, choices, release), "plugin": clone or plugin_fingerprint()}
    stamp = venv / _STAMP
    found = json.loads(stamp.read_bytes()) if stamp.exists() else {}
    if found == wanted and (venv / "bin/python").exists():
        return
    _make_venv(venv)
    stamp.write_text("{}")  # until all is there
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        scratch = Path(folder)
        plugin = f"--editable={clone}" if clone else plugin_wheel(scratch)
        ours = (plugin, "--reinstall-package=pytest-memprofile")
        if found.get("pins") == wanted["pins"]:
            _pip_install(venv, *ours, "--no-deps")
        else:
            # Runs fill in a cached environment's bytecode. A user's shell may forbid that.
            compiled = ["--compile-bytecode"] if editable else []
            _install_pinned(venv, pins, choices, release, scratch, say, (*ours, *compiled))
    stamp.write_text(json.dumps(wanted))


def _install_pinned(
    venv: Path,
    pins: Pins,
    choices: Choices,
    release: str | None,
    scratch: Path,
    say: Say,
    plugin: Iterable[str | Path],
) -> None:
    """vLLM and then vllm-ascend, as in that project's images: no one set satisfies them both."""
    vllm: str | Path = f"vllm=={pins.vllm}"
    if choices.vllm_clone:
        vllm = vllm_wheel(pins, choices.vllm_clone, scratch)
    chosen = pins.vllm_commit if choices.vllm_clone else pins.vllm
    say(f"installing vLLM {chosen} and torch-npu {pins.version_of('torch-npu')} in {venv}")
    requirements = [_on_the_index(Requirement(each), say) for each in pins.requirements]
    ascend = (
        f"vllm-ascend=={release}" if release else _without_code(venv, pins, choices, scratch, say)
    )
    exact = (each for each in requirements if "==" in str(each.specifier))
    (scratch / "overrides.txt").write_text(_lines(exact))
    (scratch / "excludes.txt").write_text(_lines(_LEFT_OUT))
    rules = [f"--{name}={(scratch / name).as_uri()}.txt" for name in ("overrides", "excludes")]
    _pip_install(venv, *rules, vllm)
    rest = (*map(str, requirements), *pins.for_tests, *choices.packages, *plugin)
    _pip_install(venv, *rules, "--reinstall-package=vllm-ascend", ascend, *rest)


def _pip_install(venv: Path, *words: str | Path) -> None:
    try:
        _uv("pip", "install", "--python", venv, *words, doing="install what is pinned")
    except ProgramError as error:
        raise PinError(str(error)) from None


def _on_the_index(requirement: Requirement, say: Say) -> Requirement:
    """A pin of a development or a local build becomes one of the release that it leads to."""
    name = canonicalize_name(requirement.name)
    for specifier in requirement.specifier:
        if "+" in specifier.version and name not in _LEFT_OUT:
            public = Version(specifier.version).base_version
            say(f"{name} {specifier.version} is not on the index; {public} takes its place")
            requirement.specifier = SpecifierSet(f"=={public}")
    return requirement


def _without_code(venv: Path, pins: Pins, choices: Choices, scratch: Path, say: Say) -> Path:
    """vllm-ascend as its entry points and compiled parts alone, so no other Python code can run."""
    if choices.extension:
        version, built = f"{pins.vllm}+own.extension", _built_files(choices.extension)
        _require_same_python(built, venv)
    else:
        release = _nearest_wheel(venv, pins, scratch)
        say(f"borrowing the compiled extension of vllm-ascend {release.version}")
        version, built = release.version, _built_files(Path(str(release.locate_file(""))))
    files = {f"vllm_ascend/{file.name}": file for file in built}
    return write_wheel(scratch, "vllm-ascend", version, files, entry_points=pins.entry_points)


def _nearest_wheel(venv: Path, pins: Pins, scratch: Path) -> metadata.Distribution:
    """The newest up to the pinned vLLM's number, or else the first after it."""
    torch, seen = pins.version_of("torch"), []
    searches = (f"<={pins.vllm}", "highest"), (f">{pins.vllm}", "lowest")
    for versions, resolution in searches:
        try:
            release = _unpack(venv, versions, scratch / resolution, f"--resolution={resolution}")
        except ProgramError:
            continue
        if (its_torch := pins_of_release(release).version_of("torch")) == torch:
            return release
        seen.append(f"; {release.version} is built for torch {its_torch}")
    raise PinError(
        f"mismatch: this checkout pins torch {torch}, and no nearby wheel of vllm-ascend is built "
        f"for that{''.join(seen)}; build the extension, and name its folder with --extension"
    )


def _unpack(venv: Path, versions: str, target: Path, *options: str) -> metadata.Distribution:
    alone = ("--no-deps", "--only-binary=:all:", "--prerelease=allow", "--upgrade", *options)
    where = ("--python", venv, "--target", target)
    wanted = f"vllm-ascend{versions}"
    _uv("pip", "install", *where, *alone, wanted, doing=f"download a wheel of {wanted}")
    return next(iter(metadata.distributions(name="vllm-ascend", path=[str(target)])))


def _built_files(folder: Path) -> list[Path]:
    """What a build adds to the package, in that folder or in the package below it."""
    for package in (folder, folder / "vllm_ascend"):
        if any(package.glob(EXTENSION)):
            return built_files(package)
    raise MemprofileError(f"{folder} holds no {EXTENSION}; name the folder that it was built in")


def _require_same_python(built: list[Path], venv: Path) -> None:
    ask = "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))"
    suffix = run_program(venv / "bin/python", "-Sc", ask, doing="start Python").strip()
    found = [file.name for file in built if file.match(EXTENSION)]
    if f"vllm_ascend_C{suffix}" not in found:
        raise MemprofileError(
            f"mismatch: the extension is {found[0]}, and this environment's Python loads "
            f"vllm_ascend_C{suffix}; build it for that Python and this kind of machine"
        )


def _make_venv(venv: Path) -> None:
    if (venv / "bin/python").exists() and (venv / "pyvenv.cfg").exists():
        return
    if (
        venv.exists()
        and not (venv / "pyvenv.cfg").exists()
        and (venv.is_file() or any(venv.iterdir()))
    ):
        raise MemprofileError(f"{venv} exists and is no virtual environment; name a new folder")
    python = sys.executable if _python() in _PYTHONS else str(_PYTHONS)
    _uv("venv", "--allow-existing", "--python", python, venv, doing=f"make {venv}")


def _python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _editable_clone() -> str | None:
    """Where the running plugin is edited in place, a user's environment follows those edits."""
    return str(PLUGIN.parent) if (PLUGIN.parent / "pyproject.toml").exists() else None


def _lines(items: Iterable[object]) -> str:
    return "".join(f"{item}\n" for item in items)


def _uv(*words: str | Path, doing: str) -> None:
    # From the cache, so that a project's own uv settings play no part.
    run_program(find_uv_bin(), "--quiet", *words, cwd=cache_folder(), doing=doing)
