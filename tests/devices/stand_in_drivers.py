"""Stand-ins for the tools of drivers that are absent."""

import sys
from types import SimpleNamespace


def npu_smi_text(chips):
    """What `npu-smi info` prints, given each chip's (pid, MiB) pairs. Cards are numbered 0, 2, …"""
    lines = [
        "| npu-smi 0.0            Version: 0.0 |",
        "| NPU   Name | Health | Power(W)    Temp(C)           Hugepages-Usage(page)|",
        "| Chip       | Bus-Id | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |",
    ]
    for at, processes in enumerate(chips):
        used = sum(size for _, size in processes)
        lines += [f"| {2 * at} 910B3 | OK | 90.0 40 0 / 0 |", f"| 0 | NA | 0 0 / 0 {used}/ 65536 |"]
    lines.append("| NPU     Chip | Process id | Process name | Process memory(MB) |")
    for at, processes in enumerate(chips):
        rows = [f"| {2 * at} 0 | {pid} | python | {size} |" for pid, size in processes[:8]]
        lines += rows or [f"| No running processes found in NPU {2 * at} |"]
    return "\n".join(lines)


def install_program(folder, name, script):
    program = folder / name
    program.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
    program.chmod(0o755)
    return program


def install_npu_smi(folder, chips):
    return install_program(folder, "npu-smi", f"cat <<'END'\n{npu_smi_text([[]] * chips)}\nEND")


class NvmlError(Exception):
    pass


def install_nvml(monkeypatch, count, processes=lambda index: []):
    nvml = SimpleNamespace(
        NVMLError=NvmlError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: count,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID=lambda uuid: int(uuid.removeprefix("GPU-u")),
        nvmlDeviceGetUUID=lambda index: f"GPU-u{index}",
        nvmlDeviceGetComputeRunningProcesses=lambda index: [
            SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in processes(index)
        ],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    return nvml
