"""Wheels for what the package index does not have. They are zipped, and nothing is built."""

import zipfile
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from pytest_memprofile._revisions.pins import EntryPoints, entry_points_of

PLUGIN = Path(__file__).parent.parent

Files = Mapping[str, Path | str]  # by the name in the wheel: a file to copy, or the text itself


def write_wheel(
    folder: Path,
    name: str,
    version: str,
    files: Files,
    *,
    requires: Iterable[str] = (),
    entry_points: EntryPoints,
) -> Path:
    stem = f"{name.replace('-', '_')}-{version}"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    groups = (line for group, points in entry_points.items() for line in (f"[{group}]", *points))
    about = {
        "METADATA": ["Metadata-Version: 2.1", *fields],
        "WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": list(groups),
    }
    members = {**files, **{f"{stem}.dist-info/{n}": "\n".join(t) + "\n" for n, t in about.items()}}
    record = f"{stem}.dist-info/RECORD"
    members[record] = "".join(f'"{member}",,\n' for member in (*members, record))
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", strict_timestamps=False) as archive:
        for member, content in members.items():
            if isinstance(content, Path):
                archive.write(content, member)
            else:
                archive.writestr(member, content)
    return wheel


def files_of(package: Path) -> dict[str, Path]:
    found = (f for f in sorted(package.rglob("*")) if f.is_file() and "__pycache__" not in f.parts)
    return {file.relative_to(package.parent).as_posix(): file for file in found}


def plugin_wheel(folder: Path) -> Path:
    """The very code that is running. Its name on the index may be somebody else's package."""
    ours = metadata.distribution("pytest-memprofile")
    start_up = f"{PLUGIN.name}.pth"
    return write_wheel(
        folder,
        "pytest-memprofile",
        ours.version,
        {**files_of(PLUGIN), start_up: PLUGIN.parent / start_up},
        requires=ours.requires or (),
        entry_points=entry_points_of(ours),
    )
