"""`memprofile doctor`: what a gated run would find here, and whether its meter reads true."""

import argparse
import dataclasses
import os
import platform
import tempfile
from importlib import metadata
from pathlib import Path

from pytest_memprofile._backends import open_meter
from pytest_memprofile._backends.detect import resolve_device
from pytest_memprofile._backends.leases import DeviceLeases
from pytest_memprofile._cli.against_virtual import (
    differences,
    require_comparable,
    virtual_device_like,
)
from pytest_memprofile._data.profile import Device
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.vllm.platforms import platform_of
from pytest_memprofile._engines.vllm.supported import newer_than_tested
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._startup import enter_device
from pytest_memprofile._stored_files import writing

_PACKAGES = ("pytest-memprofile", "pytest", "torch", "torch-npu", "vllm", "vllm-ascend")
_LEASE_SECONDS = 30


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show the device, the meter and the versions, and prove the meter"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("--device", default="auto", metavar="D", help="as --memprofile-device")
    parser.add_argument(
        "--against",
        metavar="D",
        help="run some operators and a small engine on this virtual device too, and list the "
        "differences (default: on a card, its preset; `none` leaves this out)",
    )
    parser.add_argument("--no-engine", action="store_true", help="compare the operators alone")
    parser.add_argument(
        "--output",
        type=Path,
        default="memprofile-doctor.txt",
        metavar="F",
        help="where the differences are saved (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.against not in (None, "none"):
        require_comparable(args.against, args.device)
    versions = {name: version for name in _PACKAGES if (version := _version(name))}
    installed = (f"{name} {version}" for name, version in versions.items())
    _show("versions", about := ", ".join([f"Python {platform.python_version()}", *installed]))
    for warning in newer_than_tested(versions):
        _show("warning", warning)
    problems = []
    try:
        spec = resolve_device(args.device, dry_run=False)
        if "vllm" in versions:
            problems += _plugin_problems(spec)
        if "torch" not in versions:
            raise MemprofileError("torch is not installed; run `pip install torch`")
        given = dict(os.environ)  # examining puts this process on the device
        device, lease = _examine(spec)
        _compare(args, device, given | lease, f"{about}, on {platform.machine()}")
    except MemprofileError as error:
        problems.append(str(error))
    for problem in problems:
        _show("problem", problem)
    _show("result", "not ready" if problems else "ready")
    return 1 if problems else 0


def _compare(args: argparse.Namespace, device: Device, env: dict[str, str], about: str) -> None:
    virtual = args.against
    if virtual is None and device.mode == "hardware":
        virtual = virtual_device_like(device)
        if virtual is None:
            _show("note", f"no preset takes after {device.model}; name the nearest with --against")
    if virtual in (None, "none"):
        return
    _show("comparing", f"with {virtual}, which takes a few minutes")
    lines = [about, *differences(args.device, virtual, env, engine=not args.no_engine)]
    print(text := "\n".join(lines))
    with writing(args.output):
        args.output.write_text(f"{text}\n", encoding="utf-8")
    _show(
        "saved", f"{args.output}" + "; please send it to this project" * (device.mode == "hardware")
    )


def _examine(spec: DeviceSpec) -> tuple[Device, dict[str, str]]:
    """Gives the device, and the variables that select it."""
    leases = DeviceLeases(spec)
    lease = leases.acquire(1, _LEASE_SECONDS)
    os.environ.update(lease)  # before torch reads the variable
    with tempfile.TemporaryDirectory(prefix="memprofile-") as folder:
        if spec.is_virtual:
            spec = dataclasses.replace(spec, ledger=f"{folder}/ledger")
        enter_device(spec)
        from pytest_memprofile._meters.proof import prove

        meter = open_meter(spec)
        account = meter.open_account()
        account.enter()
        try:
            account.bind(owns_process=True)
        except RuntimeError as error:
            raise MemprofileError(f"torch cannot start the device: {error}") from error
        finally:
            account.exit()
        used = format_size(meter.device_used_bytes(account.device.index))
        _show("device", f"{account.device.label}, {leases.visible_count} visible, {used} in use")
        _show("meter", meter.description)
        if outside := account.usage().outside_torch:
            _show("driver", f"this process holds {format_size(outside)} outside torch")
        for line in prove(meter, quick=False):
            _show("proved", line)
        for note in meter.take_notes():
            _show("note", note)
    return account.device, lease


def _plugin_problems(spec: DeviceSpec) -> list[str]:
    """VLLM_PLUGINS is one allow-list for every kind of plugin, and vLLM obeys it silently."""
    needed = {"memprofile": "vllm.general_plugins"}
    if spec.is_virtual:
        needed["memprofile_virtual"] = "vllm.platform_plugins"
    problems = [
        f"vLLM cannot find the plugin {name}; install pytest-memprofile in this environment"
        for name, group in needed.items()
        if name not in metadata.entry_points(group=group).names
    ]
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None:
        names = platform_of(spec).plugins_needed()
        if missing := ",".join(name for name in names if name not in allowed.split(",")):
            problems.append(f"VLLM_PLUGINS={allowed} shuts out {missing}; add that, or unset it")
    return problems


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _show(label: str, text: str) -> None:
    print(f"{label:<10}{text}".replace("\n", "\n" + " " * 10), flush=True)
