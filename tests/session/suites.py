"""Pieces of the users' test suites that these tests write."""

import textwrap

HEADER = """
import os, signal, subprocess, sys, time, unittest
import pytest, torch
from tests.gallery.toys import Encoder, KiB, MiB, after_each, block_of

def encode(memprofile, leak=False, name="encoder"):
    model, hoard = Encoder(32, depth=4), []
    if leak:
        after_each(model.blocks, lambda layer, output: hoard.append(block_of(64 * KiB)))
    with memprofile.watch(model, name=name):
        model.encode(8)
"""


def write_suite(project, body, name="test_suite.py"):
    project.write(name, HEADER + textwrap.dedent(body))
