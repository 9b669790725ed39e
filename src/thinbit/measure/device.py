"""Devices: the facts that decide whether an earlier timing still applies, and the lock for timing and capture."""

import functools
import importlib.metadata
import os
import platform
import threading
from pathlib import Path

import psutil
import torch

from thinbit.compat.aten import cpu_has_avx512_bf16
from thinbit.errors import explained
from thinbit.measure import cards

# These cap the instructions that torch's CPU libraries use.
ISA_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
DEVICE_LOCK = threading.RLock()
"""Held to time kernels, to capture a CUDA graph and to sync a device. The first two share a stream, and a sync from
another thread breaks a capture. It is re-entrant, since the run before a capture may time its own kernels."""


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        other = cards.emulated(device)
        return torch.cuda.get_device_name(device) + (f" as {cards.name_of(other)}" if other else "")
    return _processor() if device.type == "cpu" else device.type


def facts(device: torch.device) -> dict[str, str]:
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    result = {"device": name_of(device), "torch": str(torch.__version__)}
    result["float32 precision"] = str(backend.matmul.fp32_precision)
    if device.type == "cuda":
        return result | {"cuda": str(torch.version.cuda), "triton": _version("triton")}
    caps = [os.environ[variable] for variable in ISA_VARIABLES if variable in os.environ]
    instructions = " ".join([torch.backends.cpu.get_cpu_capability(), *caps])
    return result | {"threads": str(torch.get_num_threads()), "instructions": instructions}


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        with DEVICE_LOCK:
            torch.accelerator.synchronize(device)


def cpu_multiplies_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Without them, float32 GEMMs are several times faster."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and cpu_has_avx512_bf16()


@functools.cache
def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").split("\n\n")[0].splitlines()
    except OSError:
        lines = []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines give one name to several generations.
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


@functools.cache
def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def checked_device(name: str | torch.device) -> torch.device:
    known = "'cpu' or 'cuda'" if torch.cuda.is_available() else "'cpu'"
    with explained(f"device '{name}': not available", f"Try {known}."):
        if torch.device(name).type == "meta":
            raise ValueError("it holds no values")
        return torch.empty(0, device=name).device


def device_for(device: str | None) -> torch.device:
    """The default is the GPU, if there is one."""
    return checked_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def total_memory(device: torch.device) -> int:
    """In bytes. Any device but a CUDA GPU counts as sharing the host's."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return int(gpu.total_memory if gpu else psutil.virtual_memory().total)


def has_large_shared_memory(device: torch.device) -> bool:
    """Whether a block may have 160 KB or more. On other GPUs it has 100 KB."""
    return device.type == "cuda" and cards.block_shared_bytes(device) >= 160 << 10
