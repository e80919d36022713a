"""Suites of watched encoders, for the tests that run the real gate."""

ENCODER = """
    import os

    import torch


    class Encoder(torch.nn.Module):
        def __init__(self, width, hoards):
            super().__init__()
            self.blocks = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(6))
            self.hoards, self.hoard = hoards, []

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
                if self.hoards:
                    self.hoard.append(x)
            return x


    def encode(memprofile, number=0, name="vit"):
        '''With REGRESS set, every fifth encoder keeps each block's output.'''
        width = 256 + 8 * number
        encoder = Encoder(width, hoards="REGRESS" in os.environ and number % 5 == 0)
        with memprofile.watch(encoder, name=name), torch.inference_mode():
            encoder(torch.ones(64, width))
"""

MODULE = """
    import pytest
    from encoder import encode


    @pytest.mark.parametrize("number", range({count}))
    def test_encoder(memprofile, number):
        encode(memprofile, number)
"""


def write_suite(project, *, modules, each):
    project.write("pytest.ini", "[pytest]\npythonpath = .\n")
    project.write("encoder.py", ENCODER)
    for number in range(modules):
        project.write(f"tests/test_{number}.py", MODULE.format(count=each))
