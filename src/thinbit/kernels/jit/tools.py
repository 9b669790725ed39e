"""Whether this process can compile and launch CUDA C++."""

import functools

import torch

OLDEST_NVRTC = (12, 3)


@functools.cache
def missing_tool() -> str | None:
    """PyTorch's CUDA builds for Linux bring both packages with them."""
    if torch.version.cuda is None:
        return "needs a CUDA build of PyTorch"
    major = torch.version.cuda.split(".")[0]
    try:
        from cuda.bindings import nvrtc

        version = nvrtc.nvrtcVersion()[1:]
    except (ImportError, RuntimeError, OSError):
        return f"needs NVRTC: pip install 'cuda-bindings=={major}.*' 'cuda-toolkit[nvrtc]=={major}.*'"
    return "needs NVRTC {}.{} or later".format(*OLDEST_NVRTC) if version < OLDEST_NVRTC else None
