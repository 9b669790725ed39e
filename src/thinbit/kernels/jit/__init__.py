"""CUDA C++ without nvcc: compiling it with NVRTC, and launching it through the driver."""
