import importlib.metadata

from support import python

import thinbit


def test_public_names_resolve():
    assert all(callable(getattr(thinbit, name)) for name in thinbit.__all__)
    assert thinbit.__version__ == importlib.metadata.version("thinbit")


def test_the_library_imports_neither_triton_nor_transformers():
    code = """
sys.modules["triton"] = sys.modules["transformers"] = None
import torch, thinbit
layer = torch.nn.Linear(32, 32)
thinbit.quantize(layer, "int8")
print(*layer(torch.ones(1, 32)).shape, callable(thinbit.autoquant), callable(thinbit.load))
"""
    assert python(code).split() == ["1", "32", "True", "True"]
