"""Writes modelopt_layers.safetensors: one random layer, exported and decoded again by NVIDIA ModelOpt 0.49."""

from pathlib import Path

import torch
from modelopt.torch.export.quant_utils import to_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file


def fp8(weight):
    scale = weight.abs().amax() / 448
    codes = to_quantized_weight(weight, scale, "fp8")
    values = FP8QTensor(weight.shape, weight.dtype, codes).dequantize(scale=scale)
    return {"weight": codes, "weight_scale": scale, "values": values}


def nvfp4(weight):
    scale, tensor_scale = NVFP4QTensor.get_weights_scaling_factor(weight, 16)
    codes = to_quantized_weight(weight, scale, "nvfp4", tensor_scale, 16)
    stored = NVFP4QTensor(weight.shape, weight.dtype, codes)
    values = stored.dequantize(scale=scale, double_scale=tensor_scale, block_sizes={-1: 16})
    return {"weight": codes, "weight_scale": scale, "weight_scale_2": tensor_scale, "values": values}


if __name__ == "__main__":
    torch.manual_seed(0)
    tensors = {
        f"modelopt_{case.__name__}.{name}": each.contiguous()
        for case in (fp8, nvfp4)
        for name, each in (case(0.1 * torch.randn(32, 128)) | {"input_scale": torch.tensor(0.02)}).items()
    }
    save_file(tensors, Path(__file__).with_name("modelopt_layers.safetensors"))
