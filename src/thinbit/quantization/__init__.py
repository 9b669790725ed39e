"""`thinbit.quantize`, and calibration: GPTQ with AWQ or SmoothQuant scaling. It never changes the stored format."""
