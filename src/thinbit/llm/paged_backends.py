"""Picks the runner for a model's device, and sizes its cache to the memory that there is."""

from typing import Any

import psutil
import torch

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError
from thinbit.llm import cpu_backend, cuda_support
from thinbit.llm.cpu_paged import CpuRunner
from thinbit.llm.cuda_paged import CudaRunner
from thinbit.llm.kv_cache import cache_bytes, page_bytes
from thinbit.llm.paged_runner import PagedRunner
from thinbit.llm.pages import PAGE, Capacity
from thinbit.llm.reused_backend import check_bounds
from thinbit.llm.torch_paged import TorchRunner
from thinbit.measure.device import total_memory
from thinbit.models.decoder import Decoder, UnsupportedError

SPARE_SLOTS = 16
"""Beyond those of the running sequences: for the states of drafts and of shared prefixes."""
ACTIVATION_BYTES, HEADROOM = 3 << 29, 0.04
"""What a GPU's cache leaves free: these bytes, and this share of all its memory."""


class NoRoomError(ThinbitError):
    """For a KV cache."""


def open_runner(decoder: Decoder, capacity: Capacity, *, fp8_cache: bool = False, **options: Any) -> PagedRunner:
    """`options` are those of `PagedRunner`."""
    kind: type[PagedRunner] = TorchRunner
    notes: tuple[str, ...] = ()
    try:
        check_bounds(decoder)
        if decoder.like.is_cuda:
            cuda_support.check_support(decoder, fp8_cache=fp8_cache, paged=True)
            kind = CudaRunner
        elif decoder.like.is_cpu:
            cpu_backend.check_support(decoder)
            kind = CpuRunner
    except UnsupportedError as reason:
        notes = (f"Generating with torch's operators, which is slower: the fused loop {reason}.",)
    runner = kind(decoder, capacity, fp8_cache=fp8_cache, **options)
    runner.notes += notes
    return runner


def cache_memory(device: torch.device) -> int:
    """The bytes that a new cache may take."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available // 2)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(free - ACTIVATION_BYTES - int(HEADROOM * total_memory(device)), free // 2)


def capacity_for(decoder: Decoder, *, tokens: int, running: int, length: int, fp8: bool, draft_bytes: int) -> Capacity:
    """As much of that as fits. `draft_bytes` is what a drafter adds to each page."""
    memory, of_slot = cache_memory(decoder.like.device), cache_bytes(decoder, 1, PAGE, fp8=fp8, pages=0)
    of_page, pages, slots = page_bytes(decoder, fp8=fp8) + draft_bytes, cdiv(tokens, PAGE), running
    if of_slot:
        slots = max(1, min(running + SPARE_SLOTS, max(memory // 2, memory - pages * of_page) // of_slot - 1))
    if of_page:
        pages = min(pages, (memory - (slots + 1) * of_slot) // of_page - 1)
    if pages < 1:
        raise NoRoomError(f"out of memory on {decoder.like.device}: the model leaves no room for a KV cache.")
    return Capacity(pages, slots, min(length, pages * PAGE))
