import pytest
import torch
from batch_sampling_cases import *  # noqa: F403

pytest.importorskip("cuda.bindings")
from thinbit.kernels.sampling.sample import Sampler
from thinbit.llm.batch_sampler import BatchSampler, Query, SamplingState
from thinbit.llm.sampling import Sampling


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def place(request):
    return lambda logits: logits.to("cuda", request.param)


def test_a_seed_gives_the_tokens_of_the_static_loop():
    logits = torch.randn(300, 128_257, device="cuda", dtype=torch.bfloat16)
    sampling, static = Sampling(temperature=0.9, top_p=0.9, seed=2**64 - 5), Sampler(*logits.shape, logits)
    static.logits.copy_(logits)
    static.start(range(300), **sampling.settings())
    static()
    queries = [Query(SamplingState(sampling, [1], 1, row), row) for row in range(300)]
    assert BatchSampler()(logits, queries).tokens.tolist() == static.tokens.tolist()
