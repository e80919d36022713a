import contextlib
import tempfile
from pathlib import Path

from tests.pages import GENERATED

for module in GENERATED:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        module.PAGE.write_text(module.page(Path(folder)), encoding="utf-8")
