import pytest

from pytest_memprofile._backends.detect import resolve_device
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._devices import host
from pytest_memprofile._devices.presets import PRESETS
from pytest_memprofile._devices.spec import DeviceSpec, parse_device, spec_from_environment
from pytest_memprofile._errors import MemprofileError


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("npu", DeviceSpec("npu")),
        (" CUDA ", DeviceSpec("cuda")),
        ("virtual", DeviceSpec("generic", 4 * GiB)),
        ("virtual:512MiB", DeviceSpec("generic", 512 * MiB)),
        ("Virtual: 1.5 gib x 2", DeviceSpec("generic", 1536 * MiB, 2)),
        ("virtual:910B3", DeviceSpec("npu", PRESETS["910b3"].total_bytes, 1, "910b3")),
        ("virtual:910b3:8GiBx4", DeviceSpec("npu", 8 * GiB, 4, "910b3")),
        ("virtual:2Gix2", DeviceSpec("generic", 2 * GiB, 2)),
        ("virtual:1048576", DeviceSpec("generic", MiB)),
        ("virtual:cuda", DeviceSpec("cuda", 4 * GiB)),
        ("virtual:CUDAx2", DeviceSpec("cuda", 4 * GiB, 2)),
        ("virtual:cuda:80GiBx8", DeviceSpec("cuda", 80 * GiB, 8)),
        ("virtual:h100", DeviceSpec("cuda", PRESETS["h100"].total_bytes, 1, "h100")),
    ],
)
def test_forms(text, spec):
    assert parse_device(text) == spec


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is not a device"),
        ("tpu", "is not a device"),
        ("cuda:0", "is not a device"),
        ("virtual:4G", "is ambiguous"),
        ("virtual:910z", "name a preset: .*910b3"),
        ("virtual:-1GiB", "is not a size"),
        ("virtual:910B", r"family of cards; name one of 910b1 .*910b4 \(29.5 GiB\)"),
        ("virtual:A2x2", "family of cards; name one of 910b1 .*910b4"),
        ("virtual:3090", "with its unit.*name a preset"),
        ("virtual:310B", "with its unit.*name a preset"),
        ("virtual:RTX 3090", "name a preset"),
        ("virtual:H100 PCIe", "name a preset"),
        ("virtual:h100:80", "with its unit"),
        ("Ascend910B3", "use virtual:910b3$"),
        ("virtual:0", "cannot hold 0 bytes"),
        ("virtual:9999TiB", "cannot hold"),
        ("virtual:cuda:256MiB", "context takes 256 MiB"),
        ("virtual:4GiBx0", "1 to 16"),
        ("virtual:4GiBx17", "1 to 16"),
    ],
)
def test_bad_forms(text, complaint):
    with pytest.raises(MemprofileError, match=complaint):
        parse_device(text)


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("310P", "310p3"),
        ("Ascend 910C", "a3"),
        ("a100-80gb", "a100"),
        ("A100 40GB", "a100-40gb"),
        ("RTX 4090", "rtx4090"),
        ("4090", "rtx4090"),
        *((name, name) for name in PRESETS),
        *((preset.model, name) for name, preset in PRESETS.items()),
    ],
)
def test_a_card_by_any_of_its_names(name, preset):
    total = PRESETS[preset].total_bytes
    backend = {"ascend": "npu", "nvidia": "cuda"}[PRESETS[preset].vendor]
    assert parse_device(f"virtual:{name}") == DeviceSpec(backend, total, 1, preset)
    assert parse_device(f"virtual:{name} x2") == DeviceSpec(backend, total, 2, preset)


def test_a_dry_run_needs_a_virtual_device():
    with pytest.raises(MemprofileError, match="needs a virtual device"):
        parse_device("npu", dry_run=True)


def test_a_spec_travels_in_the_environment(monkeypatch):
    spec = DeviceSpec("generic", GiB, 2, "910b3", dry_run=True, ledger="/a b/内存")
    for name, value in spec.environment().items():
        monkeypatch.setenv(name, value)
    assert spec_from_environment() == spec


@pytest.fixture
def small_container(monkeypatch, tmp_path):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limit").write_text(f"{GiB}\n")
    limits = [tmp_path / name for name in ("absent", "unlimited", "limit")]
    monkeypatch.setattr(host, "_CONTAINER_LIMITS", limits)


@pytest.mark.usefixtures("small_container")
@pytest.mark.parametrize("text", ["virtual:2GiB", "virtual:600MiBx2"])
def test_more_than_the_host_has_is_refused_except_in_a_dry_run(text):
    with pytest.raises(MemprofileError, match="this host has 1 GiB"):
        resolve_device(text, dry_run=False)
    assert resolve_device(text, dry_run=True).dry_run


@pytest.mark.usefixtures("small_container")
@pytest.mark.parametrize("text", ["virtual:1GiB", "virtual:512MiBx2"])
def test_what_fits_is_let_through(text):
    assert resolve_device(text, dry_run=False) == parse_device(text)
