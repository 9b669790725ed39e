"""The GEMM for every card from Ampere on, on mma.sync and cp.async."""
