"""The file that `memprofile estimate vllm serve --config` names."""

import pytest

from pytest_memprofile._engines.vllm import serve_command
from pytest_memprofile._errors import MemprofileError


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"model: a/b\nmax-model-len: 4096\n  enforce-eager: true\n", "line 3"),
        (b"", "is empty"),
        (b"# model: a/b\n", "is empty"),
        (b"--max-model-len 4096\n", "got `str`"),
        (b"- model: a/b\n", "got `array`"),
        (b"4096: max-model-len\n", "got `int`"),
        ("model: a/b\n".encode("utf-16"), "utf-8"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, said):
    file = tmp_path / "serve.yaml"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(MemprofileError, match=rf"(?s)serve\.yaml .*{said}"):
        serve_command.parse(["--config", str(file)])
