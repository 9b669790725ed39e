"""Single-pass GPU kernels that quantize and dequantize, with the same bits as `formats`, and GPTQ's inner loop."""
