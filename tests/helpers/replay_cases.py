"""What a run does to a model whose blocks replay graphs, beside a twin that launches every kernel itself."""

import contextlib
import copy

import pytest
import torch
from families import build
from training_reference import BATCHES, assert_near, gradients, with_lora

import thinbit
from thinbit.train import replay

KINDS = ("smollm2", "qwen2", "qwen3", "gemma2", "gemma3", "lora", "qlora")


class Twins:
    def __init__(self, kind, device, tolerance, recipe="fp8"):
        model = build("qwen3" if "lora" in kind else kind).to(device).train()
        if kind == "qlora":
            thinbit.quantize(model.bfloat16(), "int4:g32")
        model = with_lora(model, 0.1 * (kind == "lora")) if "lora" in kind else model
        self.models, self.device, self.tolerance = (model, copy.deepcopy(model)), device, tolerance
        for each, graphs in zip(self.models, (True, False), strict=True):
            thinbit.train.convert(each, recipe, min_features=0, cuda_graphs=graphs)

    def ids(self, *shape):
        return torch.randint(320, shape, device=self.device)

    def agree(self, run):
        results, seed = [], int(torch.randint(1000, ()))
        for model in self.models:
            torch.manual_seed(seed)
            results.append(run(model))
        assert_near(*results, self.tolerance)

    def step(self, *shape, batch="plain"):
        ids = self.ids(*shape)
        self.agree(lambda model: gradients(model, ids, torch.bfloat16, **BATCHES[batch](ids)))

    def loss(self, model, ids):
        with torch.autocast(self.device, torch.bfloat16):
            return model(input_ids=ids, labels=ids, use_cache=False).loss


@contextlib.contextmanager
def counted_captures():
    captures, stock = [], replay.capture
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "capture", lambda *given: (captures.append(1), stock(*given))[1])
        yield captures


def grads(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def steady(twins, step, warm_steps=2):
    """Graphs are captured, and soon no more."""
    with counted_captures() as captures:
        for _ in range(warm_steps):
            step()
        count = len(captures)
        step()
    assert 0 < count == len(captures)


def one_shape(twins, length=64):
    steady(twins, lambda: twins.step(2, length))


def changing_lengths(twins):
    for batch in BATCHES:
        lengths = iter((19, 27, 21, 23))
        twins.step(2, 70, batch=batch)
        with counted_captures() as captures:
            for _ in range(3):
                twins.step(2, next(lengths), batch=batch)
            count = len(captures)
            twins.step(2, next(lengths), batch=batch)
        assert count == len(captures)


def accumulation(twins):
    def run(model, batches):
        model.zero_grad()
        for ids in batches:
            twins.loss(model, ids).backward()
        return grads(model)

    def step():
        batches = twins.ids(3, 2, 16)
        twins.agree(lambda model: run(model, batches))

    steady(twins, step)


def two_forwards_before_a_backward(twins):
    def run(model):
        model.zero_grad()
        first, second = (twins.loss(model, ids) for ids in batches)
        first.backward(retain_graph=True)
        (first + 2 * second).backward()
        return grads(model)

    for _ in range(2):
        batches = twins.ids(2, 2, 16)
        twins.agree(run)


def checkpointing(twins, reentrant):
    for model in twins.models:
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    steady(twins, lambda: twins.step(2, 21, batch="right padding"), 3)


def offloaded_activations(twins):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        steady(twins, lambda: twins.step(2, 16))


def results_that_are_kept(twins):
    model, kept = twins.models[0], []
    for _ in range(4):
        model.zero_grad()
        with torch.autocast(twins.device, torch.bfloat16):
            output = model(input_ids=(ids := twins.ids(2, 16)), labels=ids, output_hidden_states=True)
        output.loss.backward()
        kept += [(each.detach(), each.clone()) for each in (*output.hidden_states, *grads(model).values())]
    assert all(torch.equal(*pair) for pair in kept)


def evaluation_and_new_weights(twins):
    def evaluate(model):
        with torch.no_grad():
            loss = twins.loss(model.eval(), ids)
        model.train()
        return {"loss": loss}

    ids = twins.ids(3, 11)
    for change in ("none", "none", "data", "assign", "load"):
        for model in twins.models:
            trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
            if change == "load":
                model.load_state_dict({name: each * -1.3 for name, each in trained.items()}, strict=False)
            for each in trained.values():
                if change == "data":
                    each.data.mul_(0.7)
                elif change == "assign":
                    each.data = each.data.flip(0)
        twins.step(2, 16)
        twins.agree(evaluate)


def overflow(twins):
    model = twins.models[0]
    for factor in (1, 1, 1, torch.inf, 1):
        model.zero_grad()
        (twins.loss(model, twins.ids(2, 21)) * factor).backward()
        assert {bool(each.isfinite().all()) for each in grads(model).values()} == {factor == 1}
    twins.step(2, 21)


RUNS = (
    changing_lengths,
    accumulation,
    two_forwards_before_a_backward,
    offloaded_activations,
    results_that_are_kept,
    evaluation_and_new_weights,
    overflow,
)
