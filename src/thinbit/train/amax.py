"""The amax histories of a layer's GEMMs, in memory that outlives every CUDA graph.

They hang on the weight's storage, which is all that a compiled graph or a checkpoint's replay keeps the same. A history
only predicts a scale, so two layers may share one without harm.
"""

import itertools

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from thinbit.kernels.quantize.training_operands import AmaxHistory

HISTORIES = 1 << 14
_TABLES: dict[torch.device, Tensor] = {}
_BY_STORAGE = WeakIdKeyDictionary()
_COUNT = itertools.count()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def make_table(device: torch.device) -> None:
    """torch.compile calls it while tracing, so the table is never in the memory pool of its CUDA graphs."""
    if device not in _TABLES and device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        with torch.inference_mode(False):
            _TABLES[device] = torch.zeros((HISTORIES, 4), dtype=torch.int32, device=device)  # rows start on 16 bytes


def history(weight: Tensor, role: str) -> AmaxHistory:
    if (table := _TABLES.get(weight.device)) is None:
        return AmaxHistory()
    known, key = _BY_STORAGE.setdefault(weight.untyped_storage(), {}), (weight.storage_offset(), role)
    if key not in known:
        known[key] = AmaxHistory(table[next(_COUNT) % HISTORIES, :2])
    found: AmaxHistory = known[key]
    return found
