"""The current CUDA stream's handle. The public way builds a Stream object, which costs more than a launch."""

import torch


def raw_stream(device_index: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device_index))
