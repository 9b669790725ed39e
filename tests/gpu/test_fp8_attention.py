import pytest
import torch
from denoising_cases import CUDA, MARKS, in_float64, random

from thinbit.kernels.attention import diffusion_fp8_reference as twin
from thinbit.kernels.attention.diffusion_fp8 import attend_fp8
from thinbit.kernels.elementwise.diffusion_reference import Bound

pytestmark = MARKS


def check(q, k, v, heads, counts=None):
    """A score on the edge of two codes may round either way, so a few elements differ by a step of one weight."""
    found = attend_fp8(q, k, v, heads, counts)
    expected = twin.attend_fp8(q.double(), k.double(), v.double(), heads, counts)
    errors = (found - expected).abs() / expected.square().mean(-1, keepdim=True).sqrt()
    assert errors.mean() < 0.005 and errors.max() < 0.3, (errors.mean(), errors.max())
    assert torch.equal(found, attend_fp8(q, k, v, heads, counts))
    return found


def error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("head", "dtype"),
    [*((head, torch.bfloat16) for head in (128, 64, 72, 8)), (104, torch.float16)],
    ids=str,
)
def test_it_matches_its_twin_in_float64(head, dtype):
    for batch, heads, tokens in ((1, 1, 1), (2, 3, 95), (1, 2, 384), (3, 25, 601), (2, 22, 384), (1, 2, 2100)):
        q, k, v = random(batch, tokens, 3 * heads * head, dtype=dtype).chunk(3, -1)
        assert error(check(q, k, v, heads), in_float64(q, k, v, heads)) < 0.05
    for keys in (1, 77, 300):
        k, v = random(3, keys, 2 * heads * head, dtype=dtype).chunk(2, -1)
        counts = torch.tensor([1, (keys + 1) // 2, keys], device=CUDA, dtype=torch.int32)
        hidden = torch.arange(keys, device=CUDA) >= counts[:, None]
        expected = in_float64(q.expand(3, -1, -1), k, v, heads, -1e4 * hidden)
        k[hidden], v[hidden] = torch.nan, torch.inf
        assert error(check(q.expand(3, -1, -1), k, v, heads, counts), expected) < 0.05


@pytest.mark.parametrize("head", [64, 128])
def test_a_query_that_matches_one_key_gets_each_element_of_its_value(head):
    """The scores leap by thousands, in any tile."""
    k, v = random(2, 1000, 6 * head).chunk(2, -1)
    k, chosen = k.sign(), torch.randperm(1000, device=CUDA)
    found = attend_fp8(300 * k[:, chosen], k, v, 3)
    torch.testing.assert_close(found, v[:, chosen], rtol=2**-4 + 2**-7, atol=1e-4)


@pytest.mark.parametrize("head", [64, 128])
def test_a_long_tail_of_small_weights_is_not_lost(head):
    """One key has half of the weight, and 32,759 share the rest."""
    q, k, v = (torch.zeros(1, tokens, head, device=CUDA, dtype=torch.bfloat16) for tokens in (5, 32760, 32760))
    q[..., 0], k[0, 0, 0] = head**0.5, 10.4
    v[0, 1:] = random(32759, head) + 3
    torch.testing.assert_close(attend_fp8(q, k, v, 1).double(), in_float64(q, k, v, 1), rtol=0.02, atol=0)


def test_a_nan_stays_in_its_own_head_and_large_channels_cost_nothing():
    q, k, v = random(2, 500, 3 * 256).chunk(3, -1)
    k[..., 5] += 50
    q[..., 9] *= 64
    k[..., 9] /= 64
    expected = in_float64(q, k, v, 2)
    k[0, 250, 0] = torch.nan
    found = attend_fp8(q, k, v, 2)
    assert found[0, :, :128].isnan().all() and found[0, :, 128:].isfinite().all()
    assert error(found[1], expected[1]) < 0.05


def test_its_codes_are_its_floats_quantized():
    q, k, v = random(2, 300, 3 * 256).chunk(3, -1)
    codes, scales = torch.zeros(2, 300, 320, device=CUDA, dtype=torch.uint8), torch.zeros(2, 300, device=CUDA)
    bound = Bound(input_norms=v.float().abs().amax((1, 2)), scales=scales)
    attend_fp8(q, k, v, 2, codes=codes[..., :256], bound=bound)
    found = codes.view(torch.float8_e4m3fn).float() * scales[..., None]
    torch.testing.assert_close(found[..., :256], attend_fp8(q, k, v, 2).float(), rtol=0.07, atol=1e-4)
    assert not codes[..., 256:].any()
