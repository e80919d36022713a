"""Which platform vLLM is offered. A bare entry point stands in for an installed vllm-ascend."""

import pytest

from pytest_memprofile._devices.presets import PRESETS
from pytest_memprofile._virtual import activation
from pytest_memprofile._virtual.ascend import chips

GENERIC = "pytest_memprofile._virtual.generic.platform.VirtualPlatform"
ASK = """
    import os
    from pytest_memprofile import _virtual
    print(_virtual.platform(), "TORCH_DEVICE_BACKEND_AUTOLOAD" in os.environ)
"""


@pytest.fixture
def ascend_installed(tmp_path):
    metadata = tmp_path / "vllm_ascend-0.23.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: vllm_ascend\nVersion: 0.23.0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nascend = vllm_ascend:register\n"
    )
    (tmp_path / "vllm_ascend").mkdir()
    (tmp_path / "vllm_ascend" / "__init__.py").touch()


def test_an_ascend_preset_without_vllm_ascend_is_generic(run_python):
    if activation._ascend_is_installed():
        pytest.skip("vllm-ascend is installed")
    assert run_python(ASK).split() == [GENERIC, "False"]


@pytest.mark.usefixtures("ascend_installed")
class TestWithVllmAscend:
    def test_its_own_platform_is_left_to_be_chosen(self, run_python):
        assert run_python(ASK).split() == ["None", "True"]

    def test_a_real_device_is_left_alone(self, run_python):
        assert run_python(ASK, "npu").split() == ["None", "False"]

    def test_shutting_it_out_gives_the_generic_platform(self, run_python):
        output = run_python(ASK, VLLM_PLUGINS="memprofile,memprofile_virtual")
        assert output.split() == [GENERIC, "False"]

    def test_another_virtual_device_is_refused_with_the_remedy(self, run_python):
        source = """
            import pytest
            from pytest_memprofile import MemprofileError, _virtual
            assert _virtual.platform() is None
            with pytest.raises(MemprofileError, match="virtual:910b3:4GiB"):
                import vllm_ascend.platform
        """
        run_python(source, "virtual:1GiB")

    def test_preparing_imports_no_torch_and_can_be_repeated(self, run_python):
        source = """
            import os, sys
            from pytest_memprofile import _virtual
            _virtual.prepare()
            _virtual.prepare()
            assert "torch" not in sys.modules
            print(os.environ["PYTHONPATH"])
        """
        ours, *rest = run_python(source, PYTHONPATH="users").strip().split(":")
        assert ours.endswith("importable")
        assert rest == ["users"]


@pytest.mark.parametrize(
    ("preset", "family", "version"),
    [("910b1", "A2", 220), ("910b3", "A2", 223), ("a3", "A3", 251), ("310p3", "_310P", 202)],
)
def test_a_chip_has_torch_npus_number(preset, family, version, device_environment, monkeypatch):
    monkeypatch.setattr("os.environ", device_environment(f"virtual:{preset}"))
    assert (chips.family(), chips.soc_version()) == (family, version)


@pytest.mark.parametrize(
    "preset", [n for n, preset in PRESETS.items() if preset.vendor == "ascend"]
)
def test_every_ascend_preset_is_a_known_chip(preset, device_environment, monkeypatch):
    monkeypatch.setattr("os.environ", device_environment(f"virtual:{preset}"))
    assert chips.family() in ("A2", "A3", "_310P")
