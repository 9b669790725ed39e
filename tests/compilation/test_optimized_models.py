"""`thinbit.optimize` on a CPU, with stand-ins for code generation and CUDA graphs. A copy of a model is plain."""

import copy
import random
import warnings
import weakref
from collections import deque
from dataclasses import dataclass

import pytest
import torch
from compiling import Stack, relative, with_traced_graphs, without_code_generation
from support import tiny
from torch import nn

import thinbit
from thinbit.compat import inductor
from thinbit.compat.compiler import compiled_call
from thinbit.compilation import recording, replay, variants
from thinbit.compilation.attach import graph_count
from thinbit.compilation.blocks import Code, find_blocks


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    with torch.no_grad():
        yield without_code_generation(monkeypatch)


@pytest.fixture
def graphs(monkeypatch):
    """The blocks then skip Dynamo, to save its time."""
    monkeypatch.setattr(Code, "__call__", lambda self, block, args, kwargs: block.forward(*args, **kwargs))
    return with_traced_graphs(monkeypatch)


def optimized(model=None, scheme=None):
    model = (model or Stack()).eval()
    thinbit.optimize(model, scheme)
    return model


def check(model, calls=3, tokens=5):
    plain, inputs = copy.deepcopy(model), torch.randn(calls, 2, tokens, 64)
    for x, y in zip(inputs, [model(x) for x in inputs], strict=True):
        assert relative(y, plain(x)) < 1e-5


def notes(model):
    return " ".join(thinbit.Plan.of(model).notes)


def test_blocks_share_their_code_and_nothing_else_changes(compiled, tmp_path):
    model, settings = Stack(depth=3).eval(), torch._inductor.config.get_config_copy()
    plain = copy.deepcopy(model)
    plan = thinbit.optimize(model, "int8", inputs=[torch.randn(2, 5, 64)])
    assert len(compiled) == 1 and "3 blocks (Block)" in str(plan)
    thinbit.quantize(plain, "int8")
    model.load_state_dict(plain.state_dict())
    assert type(model) is Stack and torch._inductor.config.get_config_copy() == settings
    check(model)
    plan.save(tmp_path / "plan.json")
    assert not thinbit.Plan.load(tmp_path / "plan.json").notes

    with model.blocks[1].up.register_forward_hook(lambda module, args, y: 2 * y), pytest.warns(match="up has a hook"):
        check(model)
    check(model)
    assert "hook" not in notes(model) and len(compiled) == 1
    with torch.enable_grad(), pytest.warns(match="no_grad"):
        model(torch.randn(2, 5, 64)).sum().backward()
    assert model.blocks[0].first_norm.weight.grad is not None
    assert not notes(thinbit.dequantize(model))


def test_a_block_that_cannot_be_compiled_still_runs(monkeypatch):
    def fail(graph, inputs):
        raise RuntimeError("no C++ compiler")

    model = optimized(nn.Sequential(nn.Linear(64, 64), nn.ReLU()))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.randn(3, 7))
    assert "cannot" not in notes(model)
    monkeypatch.setattr(inductor, "compile_graph", fail)
    with pytest.warns(match=r"Sequential cannot be compiled.*no C\+\+ compiler"):
        check(model)
    assert "cannot be compiled" in notes(model)


def test_a_block_that_branches_on_its_values_is_compiled_in_pieces():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else -x

    model = optimized(Branching(64, 64))
    with pytest.warns(match="in pieces"):
        check(model, calls=6)


@dataclass(slots=True)
class Settings:
    power: int = 1


class Scaled(nn.Linear):
    sign = 1

    def __init__(self):
        super().__init__(64, 64, bias=False)
        self.factor, self.shifts = 1.0, [0.0]
        self.settings = Settings()

    def forward(self, x):
        return self.sign * super().forward(x) ** self.settings.power * self.factor + sum(self.shifts)


CHANGES = {
    "weight in place": lambda model: model[0].weight.mul_(2),
    "weight replaced": lambda model: setattr(model[1], "weight", nn.Parameter(torch.randn(64, 64))),
    "weight's memory": lambda model: setattr(model[1].bias, "data", torch.randn(64)),
    "weight's strides": lambda model: setattr(model[0].weight, "data", model[0].weight.T),
    "new bias": lambda model: setattr(model[0], "bias", nn.Parameter(torch.randn(64))),
    "attribute": lambda model: setattr(model[0], "factor", 3.0),
    "slot": lambda model: setattr(model[0].settings, "power", 2),
    "class attribute": lambda model: setattr(Scaled, "sign", -Scaled.sign),
    "list": lambda model: model[0].shifts.append(2.0),
    "module": lambda model: model.__setitem__(1, nn.Identity()),
    "one more module": lambda model: model.append(nn.Tanh()),
    "hook": lambda model: model[1].register_forward_pre_hook(lambda module, args: (-args[0],)),
    "hook on the model": lambda model: model.register_forward_hook(lambda module, args, y: -y),
    "forward": lambda model: setattr(model[1], "forward", torch.neg),
    "quantized": lambda model: thinbit.quantize(model, "fp8+fp8", search=False, skip="0"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_is_never_stale(graphs, change):
    model = optimized(nn.Sequential(Scaled(), nn.Linear(64, 64)))
    check(model, calls=4)
    assert [graph.replays for graph in graphs] == [2]
    CHANGES[change](model)
    with warnings.catch_warnings(action="ignore"):
        check(model, calls=2)


def test_graphs_are_bounded_and_idle_ones_give_way(graphs, monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 2)
    monkeypatch.setattr(replay, "IDLE_CALLS", 8)
    model = optimized(nn.Linear(64, 8))
    for tokens in (1, 2, 3):
        check(model, calls=2, tokens=tokens)
    assert len(graphs) == graph_count(model) == 2 and "2 other shapes" in notes(model)
    check(model, calls=6, tokens=3)
    assert (len(graphs), graph_count(model)) == (3, 2)
    monkeypatch.setattr(replay, "MOST_BYTES", 3000)
    check(model, calls=12, tokens=20)
    assert "too large" in notes(model)
    model.double()
    assert graph_count(model) == 0


def refusing_whole_graphs(monkeypatch, error):
    """Only the graph of a block, which gets no length, is made."""
    record = recording.record

    def refuse(call, inputs, beside):
        if len(inputs) > 1:
            raise error
        return record(call, inputs, beside)

    monkeypatch.setattr(recording, "record", refuse)


class Waiting(Stack):
    def forward(self, x, length=None):
        return super().forward(x)


def check_waiting(model, calls, tokens=5):
    plain, inputs = copy.deepcopy(model), torch.randn(calls, 2, tokens, 64)
    for x, y in zip(inputs, [model(x, torch.tensor(tokens)) for x in inputs], strict=True):
        assert relative(y, plain(x)) < 1e-5


def test_the_blocks_of_a_forward_that_waits_get_graphs_that_share_their_inputs(graphs, monkeypatch):
    refusing_whole_graphs(monkeypatch, recording.WaitsError("it waits for the GPU"))
    monkeypatch.setattr(replay, "MOST_GRAPHS", 2)
    model = optimized(Waiting(depth=3))
    check_waiting(model, calls=6)
    assert [graph.replays for graph in graphs] == [2] * 3
    assert compiled_call(model).graphs.nbytes() == 2 * 5 * 64 * 4

    model.blocks[1].factor = 3.0
    check_waiting(model, calls=3)
    with model.blocks[2].up.register_forward_hook(lambda module, args, y: 2 * y), pytest.warns(match="up has a hook"):
        check_waiting(model, calls=2)
    for tokens in (5, 6, 7):
        check_waiting(model, calls=5, tokens=tokens)
    assert graph_count(model) == 2 * 3 and "2 other shapes" in notes(model)


def test_the_blocks_of_a_forward_that_the_gpu_limits_get_no_graph(graphs, monkeypatch):
    refusing_whole_graphs(monkeypatch, recording.NotCapturedError("the GPU, and not the host, sets its speed"))
    check_waiting(optimized(Waiting()), calls=6)
    assert not graphs


class Counting(nn.Linear):
    def __init__(self, effect):
        super().__init__(64, 64)
        self.register_buffer("total", torch.zeros(()))
        self.effect, self.calls, self.seen = effect, 0, []

    def forward(self, x):
        self.effect(self, x)
        return super().forward(x) + self.total + self.calls + len(self.seen)


@pytest.mark.parametrize(
    "effect",
    [
        lambda model, x: model.total.add_(1),
        lambda model, x: setattr(model, "calls", model.calls + 1),
        lambda model, x: model.seen.append(1),
        lambda model, x: x.mul_(2),
    ],
)
def test_a_call_with_an_effect_has_it_once(graphs, effect):
    model = optimized(Counting(effect))
    plain = copy.deepcopy(model)
    for x in torch.randn(6, 2, 64):
        same = x.clone()
        assert torch.equal(model(x), plain(same)) and torch.equal(x, same)
    assert not graphs and "no CUDA graph" in notes(model)


def test_a_transformers_model_keeps_its_outputs_and_follows_its_config(monkeypatch, compiled):
    from transformers import BertConfig, BertModel

    graphs = with_traced_graphs(monkeypatch)
    config = BertConfig(vocab_size=9, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    config._attn_implementation = "eager"
    model = optimized(BertModel(config))
    plain, ids = copy.deepcopy(model), torch.randint(9, (2, 5))
    for _ in range(4):
        states = model(ids, output_hidden_states=True).hidden_states
        torch.testing.assert_close(states, plain(ids, output_hidden_states=True).hidden_states)
    assert graphs[-1].replays and len(compiled) == 1 and "pieces" not in notes(model)
    with pytest.warns(match="outputs of its parts"):
        torch.testing.assert_close(*(each(ids, output_attentions=True).attentions for each in (model, plain)))
    assert [model(ids).hidden_states for _ in range(3)] == [None] * 3
    model.config.output_hidden_states = True
    assert len(model(ids).hidden_states) == 2


def test_the_blocks_are_the_members_of_the_lists_that_repeat():
    def layers(*inner):
        return nn.Sequential(nn.Linear(2, 2), *inner)

    staged = nn.Sequential(Stack(), Stack())
    assert find_blocks(staged) == [*staged[0].blocks, *staged[1].blocks]
    with_experts = nn.ModuleList(layers(nn.LayerNorm(2), nn.ModuleList([layers(), layers()])) for _ in range(2))
    assert find_blocks(with_experts) == [*with_experts]
    flat = layers(nn.Linear(2, 2))
    assert find_blocks(flat) == [flat]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "auto"}, "Pass inputs"),
        ({"scheme": 8}, "expected a scheme"),
        ({"scheme": "int9"}, "int9"),
        ({"scheme": "int8", "budget": 0.1}, "'auto'"),
        ({"scheme": "int8", "inputs": [torch.ones(3)]}, "the model fails on this"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(arguments, message):
    model = Stack()
    with pytest.raises(thinbit.ThinbitError, match=message):
        thinbit.optimize(model, **arguments)
    assert type(model.blocks[0].up) is nn.Linear and not notes(model)


def test_auto_times_each_plan_as_it_will_run(graphs, scripted, monkeypatch):
    def benchmark(call, setups, device, **_):
        """As on a GPU that waits for the host: quantizing gains only in a replay."""
        samples = {}
        for name, setup in setups.items():
            with setup():
                call()
                before = sum(graph.replays for graph in graphs)
                call()
                replayed = sum(graph.replays for graph in graphs) > before
            samples[name] = [1.0 if name == "float" else 0.5 if replayed else 2.0] * 3
        return samples

    monkeypatch.setattr("thinbit.autotune.verify.benchmark", benchmark)
    monkeypatch.setattr("thinbit.autotune.arguments.DEFAULT_SCHEMES", {"cpu": ("int8",)})
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()
    plan = thinbit.optimize(model, "auto", inputs=[torch.randn(2, 5, 64)], budget=0.05)
    assert {layer.scheme for layer in plan} == {"int8"} and plan.result.error <= 0.05
    check(model)

    model = nn.Linear(64, 64)
    with pytest.raises(thinbit.ThinbitError, match="fails on this"):
        thinbit.optimize(model, "auto", inputs=[torch.randn(3)])
    assert not notes(model)


@pytest.mark.parametrize("writes", [False, True])
def test_a_transposed_hidden_state_is_put_in_rows_unless_the_block_writes_to_it(writes):
    class Adding(nn.Linear):
        def forward(self, x):
            return (x.mul_(2) if writes else x) + super().forward(x)

    model, x = optimized(Adding(8, 8)), torch.randn(2, 8, 5).transpose(1, 2)
    plain, same = copy.deepcopy(model), x.clone()
    for _ in range(2):
        y = model(x)
        torch.testing.assert_close((y, x), (plain(same), same))
    assert y.is_contiguous() != writes


def test_a_decoder_is_compiled_once_for_an_empty_cache_and_fills_it(compiled):
    model, ids = optimized(tiny("llama")), torch.randint(9, (2, 6))
    expected = copy.deepcopy(model)(ids).logits
    first = model(ids[:, :5])
    with warnings.catch_warnings(action="ignore"):  # the argument has another name in later versions
        rest = model(ids[:, 5:], past_key_values=first.past_key_values)
    torch.testing.assert_close(torch.cat([first.logits, rest.logits], 1), expected)
    assert len(compiled) == 1 and "reads a KV cache" in notes(model)


def test_more_kinds_of_call_are_compiled_than_dynamo_allows_one_function(compiled, monkeypatch):
    class Choosing(nn.Linear):
        def forward(self, x, name):
            return getattr(torch, name)(super().forward(x))

    monkeypatch.setattr(inductor, "recompile_limit", lambda: 1)
    monkeypatch.setattr(variants, "MOST_FUNCTIONS", 2)
    model, x = optimized(Choosing(2, 2)), torch.randn(2)
    with pytest.warns(match="2 kinds of call"):
        for name in ["sin", "cos", "exp"] * 2:
            torch.testing.assert_close(model(x, name), model.forward(x, name))
    assert len(compiled) == 2


def test_an_argument_of_the_users_own_type_gets_no_graph(graphs):
    class Scaling(nn.Linear):
        def forward(self, x, options):
            return super().forward(x) * options[0]

    model, x = optimized(Scaling(2, 2)), torch.randn(2)
    for factor in range(4):  # torch looks inside a deque
        assert torch.equal(model(x, deque([factor])), model.forward(x, [factor]))
    assert "it gets a deque" in notes(model)


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_training_mode_stops_a_graph_only_by_its_random_numbers(graphs, share):
    model, x = optimized(nn.Sequential(nn.Linear(64, 64), nn.Dropout(share))).train(), torch.randn(64)
    results = [model(x) for _ in range(4)]
    assert len(graphs) == torch.equal(*results[2:]) == (not share)
    check(model.eval())
    assert len(graphs) == 1 + (not share)


def test_a_tensor_that_is_passed_twice_stays_one_tensor(graphs):
    class Comparing(nn.Linear):
        def forward(self, x, other):
            return super().forward(x) * (1 if x is other else 2)

    model, x = optimized(Comparing(2, 2)), torch.randn(2)
    for other in [x] * 3 + [x.clone()] * 3:
        assert torch.equal(model(x, other), model.forward(x, other))
    assert len(graphs) == 2


def test_pythons_random_numbers_are_not_frozen(graphs):
    model = optimized(Counting(lambda model, x: random.random()))
    check(model)
    assert not graphs and "draws random numbers" in notes(model)


def test_a_nested_tensor_keeps_its_block_uncompiled(compiled):
    model = optimized(nn.Linear(4, 4))
    with pytest.warns(match="nested"):
        y = model(torch.nested.as_nested_tensor([torch.ones(2, 4), torch.ones(1, 4)]))
    assert torch.allclose(y[1], model.forward(torch.ones(1, 4))) and not compiled


def test_copies_run_their_own_layers(graphs):
    assert not notes(copy.deepcopy(optimized(nn.LSTM(2, 2))))
    replica, x = optimized(nn.Sequential(nn.Linear(2, 2)))._replicate_for_data_parallel(), torch.randn(2)
    replica._modules["0"] = nn.Identity()
    assert torch.equal(replica(x), x)


def test_quantizing_later_frees_the_float_weight(graphs):
    model = optimized(nn.Sequential(nn.Linear(64, 64)))
    model(torch.randn(64))
    weight = weakref.ref(model[0].weight)
    thinbit.quantize(model, "fp8+fp8", search=False)
    assert weight() is None
