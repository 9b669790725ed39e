"""The training kernels' fastest tiles that spill no registers, by benchmarks/tune_training.py on an H100."""

CASTS = {
    ("round_by_tensor", "plain"): (64, 128, 8),
    ("round_by_tensor", "swiglu"): (32, 128, 4),
    ("round_by_tensor", "swiglu_gradient"): (64, 64, 8),
    ("find_peaks", "plain"): (64, 64, 4),
    ("find_peaks", "swiglu"): (64, 64, 4),
    ("find_peaks", "swiglu_gradient"): (64, 64, 4),
    ("round_by_row", "plain"): (128, 64, 8),
    ("round_by_row", "swiglu"): (32, 128, 4),
    ("round_by_row", "swiglu_gradient"): (64, 64, 8),
    ("round_mx", "plain"): (32, 128, 4),
    ("round_mx", "swiglu"): (32, 128, 4),
    ("round_mx", "swiglu_gradient"): (32, 128, 4),
}
"""Rows, columns and warps, by kernel and source. A tile of `round_mx` is one group high."""
ATTENTION = {
    "attend": (64, 64, 4, 2, 128),
    "query_gradient": (64, 64, 4, 2, 168),
    "key_gradient": (64, 64, 4, 4, 255),
}
"""Queries, keys, warps, stages and the most registers. A program's own side is a multiple of the other."""
