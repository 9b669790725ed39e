"""Step 3: what each option would cost in error at the model's output.

To first order, a layer whose output changes by d moves the error by (g . d) ** 2, where g is the gradient of a
random projection of the model's output. So one backward pass per batch prices every layer and every option.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.autotune.options import Option
from thinbit.autotune.subject import Subject
from thinbit.errors import ThinbitError
from thinbit.measure.batches import Batch
from thinbit.measure.divergence import Custom
from thinbit.nn import ops
from thinbit.nn.convert import trial
from thinbit.nn.experts import routing_of
from thinbit.nn.sites import Site, is_linear
from thinbit.progress import bar

TIME_SHARE = 0.7
PROBE_BATCHES = 2


def price(subject: Subject, options: Mapping[Site, Sequence[Option]], batches: Sequence[Batch]) -> set[Site]:
    """Sets the `error` of every option that can be priced in time.

    Returns the sites that no compared output depends on. They seem free, but may feed one that is not compared.
    """
    called: set[Site] = set()
    try:
        priced = _by_gradient(subject, options, batches, called)
    except torch.AcceleratorError:  # the device is lost, and probing would only hide where
        raise
    except (RuntimeError, ThinbitError):  # an operator has no backward, the output has no tensor, or memory ran out
        priced = set()
    probed = {site: options[site] for site in options if site in called - priced}
    _by_probing(subject, probed, batches)
    if isinstance(subject.metric, Custom):  # it sees the whole output, and may well be zero
        return set()
    return {site for site in probed if all(option.error == 0 for option in probed[site])}


def _by_gradient(
    subject: Subject, options: Mapping[Site, Sequence[Option]], batches: Sequence[Batch], called: set[Site]
) -> set[Site]:
    totals: dict[Option, Tensor | float] = defaultdict(float)
    reached: set[Site] = set()
    anchor = torch.zeros((), requires_grad=True)
    generator = torch.Generator(subject.device if subject.device.type == "cuda" else "cpu").manual_seed(0)

    def settle(site: Site, module: nn.Module, x: Tensor, y: Tensor, grad: Tensor) -> None:
        reached.add(site)
        columns, rows = subject.rounding.folds.columns(site), subject.rounding.folds.rows(site)
        bias = getattr(module, "bias", None)
        x = x if columns is None else x / columns
        bias = bias if rows is None or bias is None else bias / rows
        for option in options[site]:
            (stored,) = subject.store(site, option.worst_choice)
            parts, key = list(stored.parameters.values()), stored.shared.key
            if is_linear(module):
                changed = ops.linear(x.to(y.dtype), parts, bias, key)
            else:
                changed = ops.decode(parts, x, key, y.dtype)
            changed = changed.float() if rows is None else changed * rows
            totals[option] += _squared_effect((changed - y).mul_(grad).sum(-1))

    def settle_experts(site: Site, routing: Sequence[Tensor], x: Tensor, y: Tensor, grad: Tensor) -> None:
        reached.add(site)
        for option in options[site]:
            with trial({site: subject.store(site, option.worst_choice)}):
                changed = site.owner.forward(x, *routing).float()
            totals[option] += _squared_effect((changed - y).mul_(grad).sum(-1))

    def tap(site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> Tensor:
        called.add(site)
        if not torch.is_grad_enabled() or not y.numel():
            return y
        # The model may go on to change its input in place, as a residual stream does.
        given = routing_of(args, kwargs) if site.stacks else [args[0] if args else next(iter(kwargs.values()))]
        x, *routing = (each.detach().clone() for each in given)
        receive = partial(settle_experts, site, routing) if site.stacks else partial(settle, site, module)
        tapped: Tensor = _Tap.apply(x, y, anchor, receive)
        return tapped

    weight = 0.0
    with ExitStack() as stack, bar("Measuring sensitivity", len(batches)) as advance:
        stack.enter_context(_frozen(subject.model))
        stack.enter_context(_without_cudnn_attention())
        for site in options:
            for module in site.modules:
                stack.enter_context(module.register_forward_hook(partial(tap, site), with_kwargs=True, prepend=True))
        for batch in batches:
            if weight and subject.clock.left(TIME_SHARE) <= 0:
                break
            weight += _backward(subject, batch, anchor, generator)
            advance()
    priced = set()
    for site in reached:
        errors = [float(totals[option]) / weight if weight else 0.0 for option in options[site]]
        if torch.tensor(errors).isfinite().all():  # float16 gradients can overflow
            priced.add(site)
            for option, error in zip(options[site], errors, strict=True):
                option.error = error
    return priced


def _backward(subject: Subject, batch: Batch, anchor: Tensor, generator: torch.Generator) -> float:
    with torch.enable_grad():
        outputs, directions, weight = subject.metric.probe(subject.run(batch), batch.mask, generator)
    if live := [index for index, output in enumerate(outputs) if output.requires_grad]:
        torch.autograd.grad([outputs[i] for i in live], anchor, [directions[i] for i in live], allow_unused=True)
    return weight


def _squared_effect(effects: Tensor) -> Tensor:
    """Averages two estimates from each row's first-order effect.

    Squaring each sample's sum has no bias, but much noise when samples are few. Squaring each row has little
    noise, but misses that the errors of a sample's tokens push the same way.
    """
    by_sample = effects.flatten(1).sum(1) if effects.dim() > 1 else effects
    return (by_sample.square().sum() + effects.square().sum()) / 2


def _by_probing(subject: Subject, options: Mapping[Site, Sequence[Option]], batches: Sequence[Batch]) -> None:
    """Where no gradient arrives: quantizes one layer at a time and runs the model."""
    if not options:
        return
    with bar("Probing layers without gradients", len(options)) as advance:
        for site in sorted(options, key=lambda site: -site.nbytes):
            if subject.clock.left(TIME_SHARE) <= 0:
                return
            for option in options[site]:
                error = subject.error({site: option.worst_choice}, batches[:PROBE_BATCHES]).value
                option.error = error**subject.metric.power
            advance()


class _Tap(torch.autograd.Function):
    """Passes a layer's output y on, and later calls `receive(x, y, gradient)`. `anchor` makes autograd come here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, anchor: Tensor, receive: Callable[..., None]) -> Tensor:
        ctx.receive = receive
        ctx.save_for_backward(x, y.detach())  # a checkpointed block drops only what is saved this way
        return y.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        ctx.receive(*ctx.saved_tensors, grad)
        return None, grad, None, None


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad = False
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """torch reuses cuDNN's backward plan whatever the gradient's strides. FLUX's two kinds of block differ only in
    those, so the second would be read out of bounds."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
