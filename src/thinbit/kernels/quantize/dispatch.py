"""Quantizing and dequantizing with a GPU kernel where there is one, and with `formats` otherwise. The bits agree."""

import torch
from torch import Tensor

from thinbit.formats import encoding
from thinbit.formats.encoded import Encoded
from thinbit.formats.scales import E8M0_NAN
from thinbit.formats.schemes import Spec, parse
from thinbit.kernels.jit.launch import missing_tool
from thinbit.kernels.quantize import run
from thinbit.kernels.quantize.run import Conversion
from thinbit.measure import cards


class _Dispatching(Encoded):
    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequantize(self, dtype)


def encode(tensor: Tensor, format: str) -> Encoded:
    """Stores `tensor` in a format such as "mxfp4" or "int4:g64", with scales along its last dimension.

    Values round to nearest, ties to even, and float64 is first rounded to float32. An MX format with no rule named
    follows OCP's `floor`. NaN and inf are refused. While a CUDA graph is captured nothing can be checked, so there
    they make the values that share their scale decode to NaN.
    """
    scheme, result = parse(format), None
    if not scheme.dynamic and _on_gpu(tensor) and refusal(scheme.weights, tensor, quantizing=True) is None:
        with torch.cuda.device(tensor.device):
            result = run.quantize(tensor, scheme.weights)
            if not torch.cuda.is_current_stream_capturing() and not _is_finite(result):
                result = None
    result = result or encoding.encode(tensor, format)
    return _Dispatching(result.spec, result.shape, result.parts)


def dequantize(encoded: Encoded, dtype: torch.dtype) -> Tensor:
    codes = encoded.parts["codes"]
    if not _on_gpu(codes) or _refusal(encoded.spec, encoded.shape, dtype, codes.device, quantizing=False):
        return Encoded.decode(encoded, dtype)

    with torch.cuda.device(codes.device):
        return run.dequantize(encoded, dtype)


def refusal(spec: Spec, floats: Tensor, *, quantizing: bool) -> str | None:
    """Why no kernel converts between `floats` and `spec`."""
    return _refusal(spec, floats.shape, floats.dtype, floats.device, quantizing=quantizing)


def _refusal(
    spec: Spec, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, quantizing: bool
) -> str | None:
    if device.type != "cuda":
        return f"{device.type} has no quantization kernels"
    conversion = Conversion(spec, shape[-1] if shape else 1, dtype)
    if reason := missing_tool() or conversion.refusal(quantizing=quantizing):
        return reason
    if cards.capability(device) < cards.OLDEST:
        return "needs compute capability {}.{}".format(*cards.OLDEST)
    return None


def _on_gpu(tensor: object) -> bool:
    """Whether it is a plain tensor with values in a GPU's memory."""
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cuda:
        return False
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.numel() > 0 and not torch.compiler.is_compiling()


def _is_finite(encoded: Encoded) -> bool:
    """NaN and inf show in the scales, so the values need no second pass."""
    scales = encoded.parts.get("tensor_scale", encoded.parts["scales"])
    if scales.dtype == torch.uint8:
        return int(scales.max()) != E8M0_NAN
    return bool(scales.view(torch.float32).max().isfinite())
