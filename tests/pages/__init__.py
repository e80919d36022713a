"""The pages of the manual that `make docs` writes. Each `page` is given a scratch folder."""

from tests.pages import commands, patches, tutorial

GENERATED = (commands, patches, tutorial)
