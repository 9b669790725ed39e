"""Run with TRITON_INTERPRET=1: checks the Triton kernels' indexing and arithmetic on the CPU.

Triton 3.6's interpreter rounds narrow floats wrongly, so they are sent through ml_dtypes. That patches private
names, which is why the development version of Triton is pinned.
"""

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from rounding_cases import check_tile
from support import assert_is_product, quantized_linear
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from thinbit.formats.encoding import encode_activations
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.triton import activations, common

NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
stock_dot, stock_patch_tensor = InterpreterBuilder.create_dot, interpreter._patch_lang_tensor


def widen(handle):
    narrow_type = NARROW.get(handle.dtype.scalar.name)
    return TensorHandle(handle.data.view(narrow_type).astype(np.float32), tl.float32) if narrow_type else handle


def cast(_builder, handle, dtype, _rounding=None):
    values, dtype = widen(handle).data, dtype.scalar
    storage, narrow_type = interpreter._get_np_dtype(dtype), NARROW.get(dtype.name)
    if narrow_type is None:
        return TensorHandle(values.astype(storage), dtype)
    largest = float(ml_dtypes.finfo(narrow_type).max) if dtype.is_fp8() else np.inf  # only fp8 saturates
    return TensorHandle(values.astype(np.float32).clip(-largest, largest).astype(narrow_type).view(storage), dtype)


def patch_tensor(tensor, scope):
    stock_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
InterpreterBuilder.create_dot = lambda builder, left, right, *rest: stock_dot(builder, widen(left), widen(right), *rest)
interpreter._patch_lang_tensor = patch_tensor
common.Launcher.__call__ = lambda self, grid, *arguments: self.kernel[grid](*arguments, **self.constants)


def check_product(kernel, scheme, dtype, rows, inputs, outputs):
    _, layer = quantized_linear(inputs, outputs, scheme, dtype, bias=rows % 2 == 1)
    run = registry.KERNELS[kernel].bind(Problem(parse(scheme), (outputs, inputs), dtype, torch.device("cpu")))
    x = torch.randn(rows, inputs).to(dtype)
    y = run(x, list(layer.encoded().parts.values()), layer.bias)
    assert_is_product(y, layer, x, precision=max(torch.finfo(dtype).eps, 1e-5))


def check_activations(name):
    x, spec = torch.randn(3, 200) * torch.tensor([[0.0], [1e-3], [50]]), parse(name).weights
    codes, scales = activations.quantizer(spec, 200)(x)
    expected = encode_activations(x, spec).parts
    assert torch.equal(codes, expected["codes"])
    assert torch.equal(scales.view(torch.int32), expected["scales"].expand(3, 1))


def main():
    torch.manual_seed(0)
    for kernel in ("triton_gemv", "triton_few_rows"):
        check_product(kernel, "int8", torch.float16, 1, 2100, 7)
        check_product(kernel, "fp8:tensor", torch.float32, 34, 48, 35)
    check_product("triton_dynamic", "int8+int8", torch.float16, 3, 300, 70)
    check_product("triton_dynamic", "fp8:tensor+fp8_e5m2:tensor", torch.float32, 1100, 32, 130)
    for name in ("int8", "fp8", "fp8_e5m2:tensor"):
        check_activations(name)
    check_tile("cpu")
    print("checked")


def training():
    import training_cases as cases

    from thinbit.kernels.attention import training as attention
    from thinbit.kernels.gemm.lora import training as lora
    from thinbit.kernels.quantize import training as quantizer

    torch.manual_seed(0)
    np.seterr(all="ignore")
    for name in cases.FORMATS:
        cases.check_quantize("none", name, 70, 133, torch.bfloat16, "cpu")
        cases.check_quantize("norm_weight", name, 7, 40, torch.float16, "cpu", rowwise=False)
        cases.check_quantize("swiglu", name, 70, 160, torch.bfloat16, "cpu", columnwise=name != "fp8")
        cases.check_quantize("swiglu_backward", name, 70, 160, torch.float32, "cpu")
        cases.check_extremes(name, "cpu")
    cases.check_quantize("none", "mxfp4:ceil", 70, 133, torch.float32, "cpu", stochastic=True)
    cases.check_quantize("swiglu_backward", "mxfp8:ceil", 33, 32, torch.float32, "cpu", stochastic=True)
    for name in cases.FORMATS[:2]:
        cases.check_amax_history(name, "cpu")
    for prologue in ("stack", "geglu", "geglu_backward"):
        cases.check_quantize(prologue, "fp8:tensor", 70, 96, torch.float32, "cpu")
    cases.check_norms_that_quantize("fp8_e5m2:tensor", 16, 48, "cpu")
    cases.check_norms_that_quantize("fp8:tensor", 3, 48, "cpu")
    cases.check_lora(lora, "fp8:tensor", 70, 300, 8, "cpu", 0.2)
    cases.check_lora(lora, "fp8", 300, 40, 70, "cpu")
    cases.check_transpose(quantizer, [48, 16, 80], 144, "cpu")
    cases.check_adamw("cpu")
    cases.check_loss_codes("cpu")
    cases.check_gated_gemm("swiglu", 133, 144, 128, "cpu")
    cases.check_rows(3, 200, torch.bfloat16, "cpu")
    cases.check_attention(attention, 1, 200, 2, 1, torch.bfloat16, "cpu")
    cases.check_attention(attention, 2, 3, 2, 2, torch.float16, "cpu", angles_by_row=True)
    print("checked")


def short_attention():
    from compiling import check_short_attention

    np.seterr(all="ignore")
    check_short_attention("cpu")
    print("checked")


def prefill():
    import prefill_cases as cases

    from thinbit.kernels.attention.delta_rule import Sizes

    torch.manual_seed(0)
    np.seterr(all="ignore")
    cases.check_attention(48, [3, 0, 140], 0, "cpu", window=70, sinks=True)
    cases.check_attention(256, [70], 50, "cpu", soft_cap=2.0, dtype=torch.float16)
    cases.check_attention(512, [40], 9, "cpu", window=9)
    cases.check_delta_rule(Sizes(1, 3, 32, 64, 4), "cpu")
    cases.check_delta_rule(Sizes(2, 2, 16, 16, 3), "cpu", torch.float16)
    print("checked")
