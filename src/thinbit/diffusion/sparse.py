"""Which schemes can be made 2:4."""

from dataclasses import replace

from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.registry import KERNELS


def sparse_twin(scheme: Scheme) -> Scheme | None:
    """None if no device has a kernel for it. Pruning would then cost accuracy and gain nothing."""
    twin = replace(scheme, weights=replace(scheme.weights, sparse=True))
    return twin if any(kernel.device and kernel.serves(twin) for kernel in KERNELS.values()) else None


def sparsified(scheme: Scheme) -> Scheme:
    twin = sparse_twin(scheme)
    if twin is None:
        raise ThinbitError(
            f"sparsify: no kernel multiplies 2:4 weights in '{scheme}'. Use 'fp8+fp8' or 'int8+int8', or leave it off."
        )
    return twin
