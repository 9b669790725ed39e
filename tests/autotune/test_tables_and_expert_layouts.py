import pytest
import torch
from support import batch_for, tiny

import thinbit
from thinbit.nn.sites import model_bytes


@pytest.mark.parametrize("kind", ["llama4", "jetmoe"])
def test_experts_without_the_common_interface_are_timed_and_estimated(kind):
    model = tiny(kind, num_hidden_layers=1)
    plan = thinbit.autoquant(model, [batch_for(kind) for _ in range(2)], bits=9.5, schemes=["int8"])
    experts = [layer for layer in plan if len(layer.shape) == 3]
    assert experts and all(layer.scheme == "int8" and layer.error > 0 and layer.microseconds for layer in experts)
    assert not any("failed" in note for note in plan.notes)


def test_an_embedding_table_is_quantized_only_to_meet_a_cap(scripted):
    name, batches = "embeddings.word_embeddings", [batch_for("bert") for _ in range(2)]
    model = tiny("bert", vocab_size=4000)
    assert thinbit.autoquant(model, batches, max_bytes=10**9, budget=0.1, schemes=["int8"])[name].scheme == "float"
    model = tiny("bert", vocab_size=4000)
    cap, expected = model_bytes(model) // 2, model(**batches[0])[0]
    assert thinbit.autoquant(model, batches, max_bytes=cap, budget=0.1, schemes=["int8"])[name].scheme == "int8"
    assert model_bytes(model) <= cap and torch.allclose(model(**batches[0])[0], expected, atol=0.2)
