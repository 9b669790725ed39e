"""GEMMs for the H100 and H200, in CUDA C++ with TMA and wgmma."""
