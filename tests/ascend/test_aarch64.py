"""The stand-in driver, built for vllm-ascend's runners and loaded under an emulator."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._simulation import ascend

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
PROGRAM = r"""
#include <cstdio>
extern "C" {
int aclrtSetDevice(int), aclrtMalloc(void**, size_t, int), aclrtFree(void*);
int aclrtGetMemInfo(int, size_t*, size_t*), aclrtMemcpy(void*, size_t, const void*, size_t, int);
int aclrtIpcMemSetImportPid();
}
size_t free_bytes() { size_t free, total; aclrtGetMemInfo(0, &free, &total); return free; }
int main() {
  void *block, *refused;
  char text[6];
  aclrtSetDevice(0);
  size_t before = free_bytes();
  aclrtMalloc(&block, 1 << 30, 0);
  aclrtMemcpy(block, 6, "hello", 6, 1);
  aclrtMemcpy(text, 6, block, 6, 2);
  printf("%zu %s %d ", before - free_bytes(), text, aclrtMalloc(&refused, 1 << 30, 0));
  aclrtFree(block);
  printf("%zu %d", before - free_bytes(), aclrtIpcMemSetImportPid());
}
"""


@pytest.mark.ascend
@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_it_counts_copies_and_refuses_there_too(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", COMPILER)
    monkeypatch.setenv("MEMPROFILE_CACHE_DIR", str(tmp_path / "cache"))
    spec = replace(parse_device("virtual:910b3:2GiB"), ledger=str(tmp_path / "ledger"))
    variables = ascend.environment(spec)
    libraries, program = Path(variables["ASCEND_HOME_PATH"], "lib64"), tmp_path / "program"
    build = [COMPILER, "-xc++", "-", f"-L{libraries}", "-lascendcl", "-o", program]
    subprocess.run(build, input=PROGRAM, text=True, check=True)
    run = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", program]
    printed = subprocess.check_output(run, env=os.environ | variables, text=True)
    assert printed == f"{2**30} hello 207001 0 500000"
