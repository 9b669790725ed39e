import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from thinbit.measure.divergence import CHUNK, token_kl


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kl_allocates_two_copies_of_a_chunk(dtype):
    p, q = torch.randn(2, 3, 10, 250_000).to(dtype)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        found = token_kl(p, q)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in seen.events()) < 2.01 * CHUNK * 4
    logs = (each.double().log_softmax(-1) for each in (q, p))
    expected = torch.nn.functional.kl_div(*logs, reduction="none", log_target=True).sum(-1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)


def test_kl_of_impossible_tokens():
    p = torch.tensor([[0, -torch.inf], [0, -torch.inf], [0, 0], [0, 0]])
    q = torch.tensor([[0, -torch.inf], [0, 0], [0, -torch.inf], [0, torch.nan]])
    torch.testing.assert_close(token_kl(p, q), torch.tensor([0, 0.693147, torch.inf, torch.nan]), equal_nan=True)
