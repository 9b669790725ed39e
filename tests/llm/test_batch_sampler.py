import pytest
import torch
from batch_sampling_cases import *  # noqa: F403
from batch_sampling_cases import byte_tokenizer

from thinbit.errors import ThinbitError
from thinbit.kernels.jit.program import Program
from thinbit.kernels.sampling import cpu, rows
from thinbit.llm import batch_sampler
from thinbit.llm.batch_sampler import BatchSampler, Query, SamplingState
from thinbit.llm.sampling import Sampling, checked_sampling


@pytest.fixture(params=["kernel", "torch"])
def place(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(batch_sampler, "rows_for", lambda logits: rows.TorchRows())
    return lambda logits: logits


def test_a_seed_gives_the_tokens_of_the_static_loop(place):
    logits, sampling = torch.randn(30, 100), Sampling(temperature=0.9, top_p=0.9, seed=2**64 - 5)
    static, program = cpu.Sampler(*logits.shape), Program()
    static.logits.copy_(logits)
    static.start(range(30), **sampling.settings())
    static.add_to(program)
    program.run()
    queries = [Query(SamplingState(sampling, [1], 1, row), row) for row in range(30)]
    assert BatchSampler()(logits, queries).tokens.tolist() == static.tokens.tolist()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("min_p", 1.5),
        ("repetition_penalty", 0),
        ("presence_penalty", float("nan")),
        ("frequency_penalty", "1"),
        ("logit_bias", {300: 1.0}),
        ("logit_bias", {3: float("inf")}),
        ("logit_bias", [3]),
        ("logits_processor", 3),
        ("logprobs", True),
        ("prompt_logprobs", 301),
        ("json_schema", "{"),
        ("json_schema", [1]),
        ("json_schema", {"type": "colour"}),
        ("json_schema", {"$ref": "#"}),
        ("json_schema", {"type": "string", "pattern": "("}),
        ("json_schema", {"$ref": "#/$defs/missing"}),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises(ThinbitError, match=f"^{option}"):
        checked_sampling(1.0, None, 1.0, 0, vocabulary=300, tokenizer=byte_tokenizer(), stop=[0], **{option: value})
