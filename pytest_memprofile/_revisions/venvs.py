"""Virtual environments that have this plugin, and are made again only when their pins change."""

import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from pytest_memprofile._compiler import cache_folder, fingerprint
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions.extensions import PYTHON
from pytest_memprofile._revisions.pins import PinError
from pytest_memprofile._revisions.programs import ProgramError, run_uv
from pytest_memprofile._revisions.wheels import PLUGIN, files_of, plugin_wheel

_STAMP = "memprofile-setup.json"

Say = Callable[[str], None]
# Is given the environment, the installer's words for this plugin, and a scratch folder.
InstallPinned = Callable[[Path, list[str], Path], None]


def cached_venv(key: str, install_pinned: InstallPinned) -> Path:
    venv = cache_folder() / "environments" / key
    venv.parent.mkdir(exist_ok=True)
    with FileLock(venv.with_suffix(".lock")):
        install(venv, key, install_pinned, is_users=False)
    return venv


def install(venv: Path, key: str, install_pinned: InstallPinned, *, is_users: bool) -> None:
    """Does nothing where the environment has all this already, and so needs no network."""
    clone = _editable_clone() if is_users else None
    wanted = {"pins": key, "plugin": clone or fingerprint(files_of(PLUGIN).values())}
    stamp = venv / _STAMP
    found = json.loads(stamp.read_bytes() or "{}") if stamp.exists() else {}
    if found == wanted and (venv / "bin/python").exists():
        return
    _make_venv(venv)
    stamp.unlink(missing_ok=True)  # until all is there
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        plugin = f"--editable={clone}" if clone else str(plugin_wheel(Path(folder)))
        ours = [plugin, "--reinstall-package=pytest-memprofile"]
        if found.get("pins") == wanted["pins"]:
            pip_install(venv, *ours)
        else:
            # Runs fill in a cached environment's bytecode. A user's shell may forbid that.
            ours += ["--compile-bytecode"] if is_users else []
            install_pinned(venv, ours, Path(folder))
    stamp.write_text(json.dumps(wanted))


def pip_install(venv: Path, *words: str | Path) -> None:
    try:
        run_uv("pip", "install", "--python", venv, *words, doing="install what is pinned")
    except ProgramError as error:
        raise PinError(str(error)) from None


def listed_in(scratch: Path, option: str, items: Iterable[object]) -> str:
    """One of the installer's options that take a file of requirements."""
    (file := scratch / f"{option}.txt").write_text("".join(f"{item}\n" for item in items))
    return f"--{option}={file.as_uri()}"


def site_packages(venv: Path) -> Path:
    return next(venv.glob("lib/python*/site-packages"))


def _make_venv(venv: Path) -> None:
    is_venv = (venv / "pyvenv.cfg").exists()
    if not is_venv and venv.exists() and (venv.is_file() or any(venv.iterdir())):
        raise MemprofileError(f"{venv} exists and is no virtual environment; name a new folder")
    if not (is_venv and (venv / "bin/python").exists()):
        run_uv("venv", "--allow-existing", "--python", PYTHON, venv, doing=f"make {venv}")


def _editable_clone() -> str | None:
    """Where the running plugin is edited in place, a user's environment follows those edits."""
    return str(PLUGIN.parent) if (PLUGIN.parent / "pyproject.toml").exists() else None
