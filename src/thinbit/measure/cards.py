"""What thinbit takes a CUDA card to be. THINBIT_GPU_ARCH makes it run as another card would."""

import os
import re

import torch

from thinbit.errors import ThinbitError

Capability = tuple[int, int]
VARIABLE = "THINBIT_GPU_ARCH"
OLDEST, FIRST_WITH_FP8, HOPPER = (8, 0), (8, 9), (9, 0)
SHARED_KB = {(8, 0): 164, (8, 6): 100, (8, 7): 164, (8, 9): 100, (9, 0): 228, (10, 0): 228, (10, 3): 228, (12, 0): 100}
"""The shared memory of an SM. A card that is not listed counts as having the least."""
RESERVED_BYTES = 1024
"""What each block takes of that, beyond its own."""


def capability(device: torch.device) -> Capability:
    """The compute capability that decides which kernels run: the card's own, or the one that it stands in for."""
    return emulated(device) or torch.cuda.get_device_capability(device)


def emulated(device: torch.device) -> Capability | None:
    if not (name := os.environ.get(VARIABLE)):
        return None
    own, digits = torch.cuda.get_device_capability(device), re.fullmatch(r"sm_(\d+)(\d)a?", name)
    wanted = (int(digits[1]), int(digits[2])) if digits else None
    if wanted == own:
        return None
    # Blackwell's kernels use no instruction that Hopper lacks.
    possible = [each for each, kb in SHARED_KB.items() if min(each, HOPPER) <= own and kb <= shared_kb(own)]
    possible = [each for each in possible if each != HOPPER or own == HOPPER]
    if wanted not in possible:
        choices = ", ".join(map(name_of, possible)) or name_of(own)
        raise ThinbitError(f"{VARIABLE}={name}: this card cannot run as that. Unset it, or choose from {choices}.")
    return wanted


def name_of(capability: Capability) -> str:
    return "sm_{}{}".format(*capability)


def processors(device: torch.device) -> int:
    """How many SMs it has."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def bytes_per_second(device: torch.device) -> float:
    """The peak bandwidth of its memory, which makes two transfers a cycle."""
    gpu = torch.cuda.get_device_properties(device)
    return float(2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8)


def sm_shared_bytes(device: torch.device) -> int:
    return shared_kb(capability(device)) * 1024


def block_shared_bytes(device: torch.device) -> int:
    """The most that one block may have."""
    return sm_shared_bytes(device) - RESERVED_BYTES


def shared_kb(capability: Capability) -> int:
    """Of an SM."""
    return SHARED_KB.get(capability, min(SHARED_KB.values()))
