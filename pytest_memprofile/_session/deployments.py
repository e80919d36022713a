"""Collects each command of a `.serve` file as a test."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_memprofile._engines.vllm.command_lines import Deployment, read_deployments
from pytest_memprofile._errors import MemprofileError

if TYPE_CHECKING:
    from pytest_memprofile._session.fixture import Memprofile

__tracebackhide__ = True  # a failing test shows the engine's frames


class DeploymentsFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            deployments = read_deployments(self.path.read_text(encoding="utf-8-sig"))
        except MemprofileError as error:
            raise self.CollectError(f"{self.path.name}: {error}") from None
        except UnicodeError as error:
            raise self.CollectError(f"{self.path.name}: {error}; save it as UTF-8") from None
        for deployment in deployments:
            yield _Deployed.of(self, deployment)


class _Deployed(pytest.Function):
    line = 1

    @classmethod
    def of(cls, file: DeploymentsFile, deployment: Deployment) -> _Deployed:
        def serve(memprofile: Memprofile, tmp_path: Path) -> None:
            memprofile._serve(deployment, tmp_path)

        item = cls.from_parent(file, name=deployment.name, callobj=serve)
        item.line = deployment.line
        return item

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line - 1, self.name
