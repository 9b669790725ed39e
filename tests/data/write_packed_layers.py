"""Writes packed_layers.safetensors: one random layer, packed and decoded again by the packages that own the formats.

Needs GPTQModel 7.7, AutoAWQ 0.2.9 and AutoRound 0.16, whose requirements conflict with those of the tests.
"""

from pathlib import Path

import torch
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

ROWS, COLUMNS = 32, 128
PARTS = ("qweight", "qzeros", "scales", "g_idx")


def layer(bits, group, *, symmetric, signed=False):
    """Its weights lie on the grid, and its zero points take every value."""
    shape = (ROWS, COLUMNS // group)
    scales = (0.01 + 0.01 * torch.rand(shape)).half() * (torch.randn(shape).sign().half() if signed else 1)
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(0, 2**bits, shape)
    steps = torch.randint(0, 2**bits, (ROWS, COLUMNS)) - zeros.repeat_interleave(group, 1)
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = steps * scales.float().repeat_interleave(group, 1)
    return linear, scales, zeros


def gptq(bits, group, *, symmetric, first=True):
    packed = TorchLinear(bits, group, symmetric, False, COLUMNS, ROWS)
    group = COLUMNS if group == -1 else group
    packed.pack_original(*layer(bits, group, symmetric=symmetric), torch.arange(COLUMNS) // group)
    values = packed.dequantize_weight().t()
    if first:
        convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(bits=bits))
    return {name: getattr(packed, name) for name in PARTS} | {"values": values}


def auto_round():
    packed = QuantLinear(4, 32, COLUMNS, ROWS, False)
    linear, scales, _ = layer(4, 32, symmetric=True, signed=True)
    packed.device = "cpu"
    packed.pack(linear, scales, 8, device="cpu")
    values = packed(torch.eye(COLUMNS, dtype=torch.float16)).t()
    return {name: getattr(packed, name) for name in PARTS[:3]} | {"values": values}


def awq():
    linear, scales, zeros = layer(4, 32, symmetric=False)
    packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.t(), zeros=zeros.t())
    values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).t()
    return {name: getattr(packed, name) for name in PARTS[:3]} | {"values": values}


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {
        "gptq": gptq(4, 32, symmetric=False),
        "gptq_v2": gptq(4, 64, symmetric=False, first=False),
        "gptq_rows": gptq(4, -1, symmetric=True),
        "gptq_8bit": gptq(8, 32, symmetric=True),
        "auto_round": auto_round(),
        "awq": awq(),
    }
    tensors = {f"{case}.{name}": each.contiguous() for case, parts in cases.items() for name, each in parts.items()}
    save_file(tensors, Path(__file__).with_name("packed_layers.safetensors"))
