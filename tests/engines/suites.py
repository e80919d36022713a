"""The start of a user's test module that runs real vLLM."""

import textwrap

HEADER = """
import os, signal, subprocess, sys, time
import pytest, torch
from vllm import LLM, SamplingParams
from pytest_memprofile import InstanceError
from tests.models import *

SMALL = {**DUMMY, "gpu_memory_utilization": 0.4, "dtype": "float32"}

@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return small_qwen3(tmp_path_factory.mktemp("models"))

def ask(llm, prompt="Hello"):
    greedy = SamplingParams(temperature=0, max_tokens=4)
    return llm.generate(prompt, greedy, use_tqdm=False)[0].outputs[0].text
"""


def write_suite(project, body):
    project.write("test_engine.py", HEADER + textwrap.dedent(body))
