"""Running the CPU's own kernels on each instruction set that this machine has."""

import contextlib

import pytest
import torch

from thinbit.kernels.jit import host

needs_compiler = pytest.mark.skipif(host.missing_tool() is not None, reason=str(host.missing_tool()))
on_every_isa = pytest.mark.usefixtures("isa")


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
