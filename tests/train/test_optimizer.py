import copy

import pytest
import torch
from support import relative

import thinbit


def run(kind, gradients, state=None, **settings):
    weight = torch.nn.Parameter(torch.ones(gradients.shape[1]) if state is None else state[0].clone())
    optimizer = kind([weight], **settings)
    if state is not None:
        optimizer.load_state_dict(copy.deepcopy(state[1]))
    for weight.grad in gradients:
        optimizer.step()
    return weight.detach(), optimizer.state_dict()


def test_it_follows_torchs_with_half_the_state():
    gradients, settings = torch.randn(50, 300) + 0.3, {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.3}
    (found, state), (expected, _) = (
        run(kind, gradients, **settings) for kind in (thinbit.train.AdamW, torch.optim.AdamW)
    )
    assert 0 < relative(found - 1, expected - 1) < 0.01
    assert [state["state"][0][name].dtype for name in ("exp_avg", "exp_avg_sq")] == [torch.bfloat16] * 2


def test_the_second_moment_decays_by_steps_far_under_its_precision():
    gradients = torch.cat((torch.full((1, 500), 30.0), torch.zeros(700, 500)))
    square = run(thinbit.train.AdamW, gradients)[1]["state"][0]["exp_avg_sq"].float().mean()
    assert square == pytest.approx(0.9 * 0.999**700, rel=0.02)


def test_a_resumed_run_gives_the_same_bits_and_torchs_state_loads():
    gradients = torch.randn(9, 40)
    expected = run(thinbit.train.AdamW, gradients)[0]
    assert torch.equal(run(thinbit.train.AdamW, gradients[4:], run(thinbit.train.AdamW, gradients[:4]))[0], expected)
    from_torch = run(thinbit.train.AdamW, gradients[4:], run(torch.optim.AdamW, gradients[:4]))[0]
    assert relative(from_torch - 1, expected - 1) < 0.02


def test_a_gradient_that_is_not_finite_shows_and_bad_settings_are_refused():
    found = run(thinbit.train.AdamW, torch.tensor([[torch.nan, torch.inf, 1], [1, 1, 1]]))[0]
    assert found.isfinite().tolist() == [False, False, True]
    with pytest.raises(thinbit.ThinbitError, match="betas"):
        thinbit.train.AdamW([torch.ones(1)], betas=(0.9, 1))


def test_a_float16_weight_keeps_its_small_moments_through_a_state_dict():
    weight = torch.ones(8, dtype=torch.float16, requires_grad=True)
    first, second = (thinbit.train.AdamW([weight]) for _ in range(2))
    weight.grad = torch.full_like(weight, 1e-4)
    first.step()
    second.load_state_dict(first.state_dict())
    assert second.state[weight]["exp_avg_sq"].tolist() == pytest.approx([1e-11] * 8, rel=0.02, abs=0)


def test_hooks_on_loading_work_as_in_torch():
    def moments(kind):
        weights = [torch.ones(4, requires_grad=True) for _ in range(2)]
        optimizer = kind(weights, betas=(0.5, 0.5))
        for weight, value in zip(weights, (1.0, -4.0), strict=True):
            weight.grad = torch.full_like(weight, value)
        optimizer.step()
        swap = lambda _, state: state | {"state": {0: state["state"][1], 1: state["state"][0]}}  # noqa: E731
        optimizer.register_load_state_dict_pre_hook(swap)
        optimizer.register_load_state_dict_post_hook(lambda own: own.state[weights[1]].update(exp_avg=torch.zeros(4)))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        found = [optimizer.state[weight]["exp_avg"].tolist() for weight in weights]
        optimizer.step()
        return found, optimizer.state[weights[1]]["exp_avg"].dtype

    assert moments(thinbit.train.AdamW) == (moments(torch.optim.AdamW)[0], torch.bfloat16)
