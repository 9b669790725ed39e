"""A layer's launches for one shape of x, with their arguments packed once.

In eager mode, packing them costs the host more than all of a float layer does. They depend only on the tensors'
addresses, and those recur, since torch's allocator hands out the same memory in every pass through a model.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from thinbit.compat.aten import allocator
from thinbit.formats.schemes import for_activations
from thinbit.kernels.gemm.kernel import Operand, Problem, Run, Weight
from thinbit.kernels.gemm.sm90.mainloops import mainloop_for
from thinbit.kernels.quantize.run import ActivationLaunches, Conversion

MOST_LAUNCHES = 1024
Launches = tuple[Callable[[], None], ...]


class Gemm(Protocol):
    """What this needs of the H100's launcher, and of the portable one."""

    problem: Problem
    outputs: int
    inputs: int

    @property
    def workspace_bytes(self) -> int: ...

    def bound(
        self, x: Operand, weights: Sequence[Weight], y: Tensor, workspace: Tensor | None, /
    ) -> Callable[[], None]: ...


class Prepared:
    """For the layers of one problem. The current device must be x's."""

    def __init__(self, gemm: Gemm, size: torch.Size) -> None:
        self._gemm = gemm
        self._rows = size.numel() // gemm.inputs
        problem, self._quantizer = gemm.problem, None
        if problem.scheme.dynamic:
            conversion = Conversion(for_activations(problem.scheme.activations), gemm.inputs, problem.dtype)
            tiled = mainloop_for(problem.scheme, problem.dtype).instruction.w_in_registers
            self._quantizer = ActivationLaunches(conversion, self._rows, problem.device, interleaved=tiled)
        self._workspace_start = self._quantizer.nbytes if self._quantizer else 0
        self._scratch_bytes = self._workspace_start + gemm.workspace_bytes
        self._new_y = allocator((*size[:-1], gemm.outputs), problem.dtype, problem.device)
        self._new_scratch = allocator((self._scratch_bytes,), torch.uint8, problem.device)
        self._launches: dict[tuple[object, ...], Launches] = {}

    @staticmethod
    def serves(gemm: Gemm) -> bool:
        """Otherwise x needs padding."""
        return gemm.inputs % 8 == 0

    def __call__(self, x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor | None:
        """x is contiguous. None if some tensor would have to be converted or copied first."""
        y = self._new_y()
        scratch = self._new_scratch() if self._scratch_bytes else y
        of_bias = None if bias is None else (bias.data_ptr(), bias.dtype, bias.shape, bias.stride())
        key = (x.data_ptr(), y.data_ptr(), scratch.data_ptr(), of_bias, *map(Tensor.data_ptr, parts))
        launches = self._launches.get(key)
        if launches is None:
            if len(self._launches) >= MOST_LAUNCHES:
                self._launches.clear()
            launches = self._launches[key] = self._bind(x, parts, bias, y, scratch)
        for launch in launches:
            launch()
        return y if launches else None

    def _bind(self, x: Tensor, parts: Sequence[Tensor], bias: Tensor | None, y: Tensor, scratch: Tensor) -> Launches:
        gemm, rows = self._gemm, self._rows
        if bias is not None and (bias.dtype, bias.device, bias.shape) != (x.dtype, x.device, (gemm.outputs,)):
            return ()
        if not all(each.device == x.device and each.data_ptr() % 16 == 0 for each in (x, *parts)):
            return ()
        if not all(each is None or each.is_contiguous() for each in (bias, *parts)):
            return ()
        weights, y = (Weight(gemm.outputs, parts, bias),), y.view(rows, -1)
        workspace = scratch[self._workspace_start :] if gemm.workspace_bytes else None
        if self._quantizer is None:
            return (gemm.bound(Operand(x.view(rows, -1)), weights, y, workspace),)
        codes, scales, quantize = self._quantizer.bound(x, scratch)
        return (quantize, gemm.bound(Operand(codes, scales), weights, y, workspace))


class PreparingRun:
    """A `Run` that can also be `prepared` for one shape of x."""

    def __init__(self, run: Run, gemm_for: Callable[[int], Gemm]) -> None:
        self._run, self._gemm_for = run, gemm_for

    def __call__(self, x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return self._run(x, parts, bias)

    def prepared(self, size: torch.Size) -> Prepared | None:
        gemm = self._gemm_for(size[:-1].numel())
        return Prepared(gemm, size) if Prepared.serves(gemm) else None
