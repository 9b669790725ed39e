"""`THINBIT_GPU_ARCH=sm_89 pytest tests/gpu` runs these as that card would."""

import pytest
import torch

from thinbit.measure import cards

CUDA = torch.device("cuda", 0)


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and cards.capability(CUDA) != cards.HOPPER:
        pytest.skip("needs an H100")
    if _has_fp8_cache(item) and cards.capability(CUDA) < cards.FIRST_WITH_FP8:
        pytest.skip("an fp8 KV cache needs FP8 instructions")


def _has_fp8_cache(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    options = [each for each in given.values() if isinstance(each, dict)]
    in_options = any(each.get("fp8_cache") or each.get("fp8") for each in options)
    return in_options or given.get("kv_cache") == "fp8" or "fp8_cache" in item.originalname


@pytest.fixture(autouse=True)
def compiled_for_the_other_card_too(monkeypatch):
    """This card would run an instruction that the one it stands in for lacks."""
    if other := cards.emulated(CUDA):
        from thinbit.kernels.jit import compiler

        cubin = compiler.cubin
        monkeypatch.setattr(compiler, "cubin", lambda text, own: cubin(text, cards.name_of(other)) and cubin(text, own))
