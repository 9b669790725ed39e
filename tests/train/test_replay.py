"""On a CPU, a stand-in for a CUDA graph runs the captured function again, on the memory that it was captured with."""

import gc
import types

import pytest
import replay_cases as cases
import torch

import thinbit
from thinbit.train import attention, batches, replay

pytestmark = pytest.mark.filterwarnings("error:thinbit")


@pytest.fixture(autouse=True)
def graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "has_fp8", lambda _: True)
    monkeypatch.setattr(attention, "flash_takes", lambda *_: True)
    monkeypatch.setattr(replay, "warm_up", lambda _, call: call())
    addresses, stock = [], replay.Graphs.run

    def run(self, *given):
        addresses[:] = [each.data_ptr() for each in given[-1]]
        return stock(self, *given)

    def capture(_, call):
        def again(captured=tuple(addresses)):
            assert tuple(addresses) == captured, "a graph would read the weights where they were"
            call()

        return types.SimpleNamespace(replay=again)

    monkeypatch.setattr(replay.Graphs, "run", run)
    monkeypatch.setattr(replay, "capture", capture)
    monkeypatch.setattr("thinbit.train.pool.unused_bytes", lambda _: 1 << 40)
    monkeypatch.setattr(replay, "_POOLS", type(replay._POOLS)())


@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_replayed_step_gives_the_gradients_of_a_plain_one(kind):
    cases.one_shape(cases.Twins(kind, "cpu", 0), 16)


@pytest.mark.parametrize("run", cases.RUNS)
def test_what_real_runs_do(run):
    run(cases.Twins("qwen3", "cpu", 0.02))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_share_one_buffer_of_activations(reentrant):
    twins = cases.Twins("lora", "cpu", 0.02)
    cases.checkpointing(twins, reentrant)
    (pool,) = replay._POOLS.values()
    assert [len(buffers) for role, buffers in pool._by_role.items() if role[0] == "saved"] == [1]


def test_without_the_vendors_attention_both_parts_of_a_block_replay(monkeypatch):
    monkeypatch.setattr(attention, "flash_takes", lambda *_: False)
    cases.changing_lengths(cases.Twins("smollm2", "cpu", 0.02))


@pytest.mark.parametrize("end", ["undone", "moved", "deleted"])
def test_the_pool_is_let_go(end):
    twins = cases.Twins("smollm2", "cpu", 0)
    for _ in range(2):
        twins.step(2, 16)
    assert replay._POOLS
    if end == "undone":
        thinbit.train.convert(twins.models[0], "bf16")
    elif end == "moved":
        twins.models[0].to(torch.float64)
    else:
        del twins
    gc.collect()
    assert not replay._POOLS


def test_a_large_batch_replays_nothing(monkeypatch):
    twins = cases.Twins("smollm2", "cpu", 0)
    weights = sum(each.numel() for each in twins.models[0].model.layers[0].parameters() if each.dim() == 2)
    monkeypatch.setattr(batches, "MAX_WORK", 32 * weights)
    twins.step(3, 16)
    assert not replay._POOLS
    twins.step(2, 16)
    assert replay._POOLS


@pytest.mark.parametrize(("unused", "kept"), [(1 << 40, True), (0, False)])
def test_evaluation_takes_the_free_buffers_only_if_memory_is_short(monkeypatch, unused, kept):
    monkeypatch.setattr("thinbit.train.pool.unused_bytes", lambda _: unused)
    twins = cases.Twins("smollm2", "cpu", 0)
    twins.step(2, 16)
    (pool,), model = replay._POOLS.values(), twins.models[0]
    model.zero_grad()
    model.eval().train()
    assert bool(pool.by_address) == kept
    twins.step(2, 16)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    twins = cases.Twins("smollm2", "cpu", 0)
    loss = twins.loss(twins.models[0], twins.ids(2, 16))
    twins.models[0].model.layers[0].input_layernorm.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_gradients_of_several_types_can_be_saved(tmp_path):
    twins = cases.Twins("qlora", "cpu", 0)
    for model in twins.models:
        model.get_decoder().layers[0].input_layernorm.requires_grad_(True)
        for adapter in (each for name, each in model.named_parameters() if "lora_" in name):
            adapter.data = adapter.data.float()
    twins.step(2, 16)
    torch.save(cases.grads(twins.models[0]), tmp_path / "gradients.pt")
    assert {each.dtype for each in torch.load(tmp_path / "gradients.pt").values()} == {torch.float32, torch.bfloat16}


def test_packing_is_searched_for_only_where_the_positions_may_have_it(monkeypatch):
    twins = cases.Twins("smollm2", "cpu", 0)
    model, ids, searches, stock = twins.models[0], twins.ids(1, 16), [], torch.diff
    monkeypatch.setattr(torch, "diff", lambda *given, **named: (searches.append(1), stock(*given, **named))[1])
    twins.loss(model, ids)
    assert not searches
    packed = {"position_ids": torch.arange(16)[None] % 5}
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(input_ids=ids, labels=ids, use_cache=False, **packed).loss
    assert searches
    model.model.register_forward_pre_hook(lambda _, given, named: (given, named | packed), with_kwargs=True)
    assert twins.loss(model, ids) == expected
