"""`optimize`: checks the request, then quantizes and attaches the fused step, all or nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from thinbit.autotune.arguments import check_numbers, open_sites, read_schemes
from thinbit.autotune.pipeline import write_plan
from thinbit.autotune.search import choices_of
from thinbit.autotune.subject import Clock
from thinbit.diffusion import auto
from thinbit.diffusion.attach import ATTENTIONS, Switches, attach, attention_refusal, detach, renames_siblings
from thinbit.diffusion.images import Comparison, ImageRequests, image_path, plan_images, record_psnr
from thinbit.diffusion.target import Target, block_sites, open_target, sparse_twin, sparsified
from thinbit.diffusion.watch import drop_leftover_forwards
from thinbit.errors import ThinbitError, first_line, is_out_of_memory, located, suggestion
from thinbit.files import StrPath
from thinbit.formats.schemes import Scheme, parse
from thinbit.measure.batches import Batch, read_batches
from thinbit.nn import quantize
from thinbit.nn.fuse import SIBLINGS, fusing, sibling_sites
from thinbit.nn.plan import ATTRIBUTE, Layer, Plan, describe, measured
from thinbit.nn.sites import Site, find_sites, listed, model_bytes

SWITCHES = "_thinbit_switches"


@dataclass(frozen=True)
class _Search:
    schemes: list[Scheme]
    budget: float
    batches: list[Batch] | None


@dataclass(frozen=True)
class _Request:
    """What each of a pipeline's transformers gets."""

    scheme: str | Plan | None
    search: _Search | None
    switches: Switches
    attention: str
    skip: Iterable[str]


@dataclass(frozen=True)
class _Optimized:
    plan: Plan
    switches: Switches
    notes: list[str]
    """Those that the plan does not keep."""

    def describe(self, name: str) -> list[str]:
        counts = Counter(layer.scheme for layer in self.plan)
        layers = ", ".join(f"{count} in {scheme}" for scheme, count in counts.most_common())
        lines = [f"its layers are {layers}.", *measured(self.plan.result), *self.plan.notes, *self.notes]
        return [f"{name}: {line}" for line in lines]


def optimize(
    target: Any,
    scheme: str | Plan | None = None,
    *,
    fuse: bool = True,
    compile: bool | None = None,
    sparsify: bool = False,
    attention: str = "auto",
    text_encoder: str | None = None,
    skip: Iterable[str] | str = (),
    budget: float | None = None,
    schemes: Iterable[str] | str | None = None,
    time_limit: float | None = None,
    inputs: Iterable[Any] | None = None,
    prompts: Sequence[str] | str | None = None,
    call_options: Mapping[str, Any] | None = None,
    images: StrPath | None = None,
) -> Plan:
    """Makes a diffusers pipeline, or its transformer, faster in place. It is then called as before.

    Args:
        scheme: One scheme for the blocks' layers, such as "fp8+fp8" or "float"; a `Plan`; or "auto", which measures.
            None keeps the layers as they are, as after `thinbit.load`.
        fuse: Allows thinbit's attention, and joins q/k/v. PixArt and FLUX.1 get a fused step written for them.
        compile: Compiles the blocks as `thinbit.optimize` does, or captures a fused step. The default is on for CUDA.
        sparsify: Prunes the blocks' weights to 2:4. "auto" does so only where the budget allows.
        attention: "torch", "thinbit", "8bit" or "fp8". "auto" takes the plan's, or else the fastest in 16 bits.
        text_encoder: A scheme for the pipeline's text encoders.
        skip: Whole dotted names or globs of the transformer's modules to leave in float.
        budget: For "auto": the most relative error at the transformer's output. The default is 0.05.
        schemes: For "auto": the schemes to choose from.
        time_limit: For "auto": seconds after which the search tries no more candidates.
        inputs: For "auto": calls of the transformer, each a dict of keyword arguments, in place of recorded ones.
        prompts: What to generate for recording steps and for the PSNR. The default is four built-in ones.
        call_options: The pipeline's other arguments for that, such as `height` and `num_inference_steps`.
        images: A file that gets the untouched and the optimized pipeline's image, side by side.

    With "auto" or any of the last three, the plan's notes give the final latents' PSNR. The plan describes the
    transformer. A second one, such as Wan's `transformer_2`, is treated alike, and the notes describe it. A call that
    fails leaves the pipeline as it was.
    """
    found = open_target(target)
    transformer, others = found.transformer, found.further_transformers()
    limit = auto.BUDGET if budget is None else budget
    check_numbers(budget=limit, time_limit=time_limit)
    clock = Clock(time_limit)
    skip = listed(skip)
    searching = isinstance(scheme, str) and scheme.strip().lower() == "auto"
    compile = found.device.type == "cuda" if compile is None else compile
    for name, flag in (("fuse", fuse), ("compile", compile), ("sparsify", sparsify)):
        if not isinstance(flag, bool):
            raise ThinbitError(f"{name}: expected True or False, got {flag!r}.")
    search = None
    if searching:
        batches = None if inputs is None else read_batches(inputs)
        search = _Search(_candidates(schemes, found, sparsify=sparsify), limit, batches)
    else:
        _refuse_given("is for the scheme 'auto'", budget=budget, schemes=schemes, time_limit=time_limit, inputs=inputs)
        scheme = _checked(scheme, sparsify=sparsify)
    request = _Request(scheme, search, Switches(fuse=fuse, compile=compile), attention, skip)
    _check(found, request)
    for name, other in others.items():
        with located(name):
            _check(other, request)
    if found.pipeline is None:
        _refuse_given("needs the whole pipeline", prompts=prompts, call_options=call_options, images=images)
    encoders = {} if text_encoder is None else _encoder_layers(found, text_encoder)
    encoder_choices, _ = quantize.choose({site: row for _, rows in encoders.values() for site, row in rows.items()})
    path = None if images is None else image_path(images)
    generates = (searching and inputs is None) or any(given is not None for given in (prompts, call_options, images))
    requests = plan_images(found.pipeline, found.device, prompts, call_options) if generates else None

    with ExitStack() as undo:
        targets = {"transformer": found, **others}
        for each in targets.values():
            undo.enter_context(_restoring_step(each.transformer))
        comparison = Comparison(requests, images=path is not None) if requests else None
        done: dict[str, _Optimized] = {}
        for name, each in targets.items():
            share = Clock(clock.left() / (len(targets) - len(done)))
            with nullcontext() if each is found else located(name):
                done[name] = _optimize_transformer(each.transformer, request, requests, share, undo)
        undo.enter_context(quantize.applying(encoder_choices))

        plan = done["transformer"].plan
        notes = [*done["transformer"].notes, *(note for name in others for note in done[name].describe(name))]
        notes += [_encoder_note(name, model, text_encoder) for name, (model, _) in encoders.items()]
        psnr = None
        if comparison:
            psnr = comparison.psnr()
            if searching:  # it is kept with the other measurements
                plan = replace(plan, notes=(*plan.notes, comparison.note(psnr)))
            else:
                notes.insert(0, comparison.note(psnr))
            if path:
                comparison.write(path)
                notes.append(f"Written: {path}, with the untouched pipeline's image on the left.")

    for model, rows in encoders.values():
        setattr(model, ATTRIBUTE, Plan(tuple(quantize.outcome(site, row) for site, row in rows.items())))
    for name, each in targets.items():
        setattr(each.transformer, ATTRIBUTE, plan if each is found else done[name].plan)
        setattr(each.transformer, SWITCHES, done[name].switches)
    record_psnr(transformer, psnr)
    return replace(plan, notes=(*plan.notes, *notes))


def _check(target: Target, request: _Request) -> None:
    """Refuses what it can before any long work."""
    transformer = target.transformer
    drop_leftover_forwards(transformer)
    _with_attention(transformer, request)
    if request.search is None:
        find_sites(transformer, request.skip)
        return
    target.check_measurable()
    open_sites(transformer, block_sites(transformer, request.skip))
    if request.search.batches is None and target.pipeline is None:
        raise ThinbitError("inputs: 'auto' needs real denoising steps. Pass the whole pipeline, or inputs=[...].")


def _optimize_transformer(
    transformer: nn.Module, request: _Request, images: ImageRequests | None, clock: Clock, undo: ExitStack
) -> _Optimized:
    """Quantizes it and attaches its step. `undo` takes the layers back if it exits with an error."""
    scheme, search, skip = request.scheme, request.search, request.skip
    switches, notes = _with_attention(transformer, request)
    undo.enter_context(_fusing_first(transformer, scheme, skip, switches))
    sites = block_sites(transformer, skip) if isinstance(scheme, str) else find_sites(transformer, skip)
    if search:
        recorded = images.record(transformer) if images and not search.batches else [search.batches or []]
        if not recorded:
            raise ThinbitError(
                "the pipeline never calls this transformer. Check call_options, which may need more steps."
            )
        steps = auto.Steps.of(recorded)
        analysis, decision, switches = auto.search(
            transformer, sites, steps, switches, schemes=search.schemes, budget=search.budget, clock=clock
        )
        undo.enter_context(quantize.applying(choices_of(decision.chosen.assignment)))
        plan = write_plan(analysis, decision)
    else:
        wanted = {} if scheme is None else quantize.match(scheme, sites)
        choices, kept = quantize.choose(wanted)
        undo.enter_context(quantize.applying(choices))
        plan = _plan_after(transformer, sites, wanted, changed=bool(choices))
        notes += kept
    chosen = _stored_attention(transformer, request) if switches.attention == "auto" else switches.attention
    if not search and chosen != plan.attention:  # what was measured no longer applies
        plan = Plan(plan.layers)

    if renames_siblings(transformer, switches):
        notes += ["Without compile, fuse only joins q/k/v.", *undo.enter_context(fusing(transformer))]
    notes += attach(transformer, switches)
    layers = describe(find_sites(transformer), plan).layers  # some may have been fused since
    return _Optimized(Plan(layers, plan.result, plan.notes, chosen), switches, notes)


def _refuse_given(why: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ThinbitError(f"{name}: {why}. Pass that, or leave {name} out.")


def _checked(scheme: str | Plan | None, *, sparsify: bool) -> str | Plan | None:
    if scheme is None or isinstance(scheme, Plan):
        if sparsify:
            raise ThinbitError("sparsify: needs one scheme, such as 'fp8+fp8', or 'auto'. A plan names its own.")
        return scheme
    return str(sparsified(parse(scheme)) if sparsify else parse(scheme))


def _candidates(names: Iterable[str] | str | None, target: Target, *, sparsify: bool) -> list[Scheme]:
    dense = read_schemes(auto.SCHEMES.get(target.device.type, ()) if names is None else names)
    sparse = list(filter(None, map(sparse_twin, dense))) if sparsify else []
    if sparsify and not sparse:
        raise ThinbitError("sparsify: none of the schemes can be 2:4. Add 'fp8+fp8' or 'int8+int8' to them.")
    return list(dict.fromkeys(dense + sparse))


def _stored_attention(transformer: nn.Module, request: _Request) -> str | None:
    plan = getattr(transformer, ATTRIBUTE, None) if request.scheme is None else request.scheme
    return plan.attention if isinstance(plan, Plan) else None


def _with_attention(transformer: nn.Module, request: _Request) -> tuple[Switches, list[str]]:
    """An attention that the call names must run. A plan's may come from another machine, so it only gets a note."""
    switches, asked, stored = request.switches, request.attention, _stored_attention(transformer, request)
    place, name = ("the plan's attention", stored) if asked == "auto" and stored else ("attention", asked)
    if not isinstance(name, str) or name not in ATTENTIONS:
        hint = suggestion(str(name), ATTENTIONS)
        raise ThinbitError(f"{place}: is {name!r}.{hint} Give one of {', '.join(ATTENTIONS)}.")
    refusal = attention_refusal(transformer, replace(switches, attention=name))
    if refusal is None:
        return replace(switches, attention=name), []
    if asked != "auto":
        raise ThinbitError(f"attention: '{name}' cannot run here ({refusal.rstrip('.')}). Leave it at 'auto'.")
    return switches, [f"The plan's attention '{name}' cannot run here ({refusal.rstrip('.')}), so it keeps 16 bits."]


def _encoder_layers(target: Target, scheme: str) -> dict[str, tuple[nn.Module, dict[Site, Layer]]]:
    with located("text_encoder"):
        parse(scheme)
    return {name: (model, quantize.match(scheme, find_sites(model))) for name, model in target.text_encoders().items()}


def _encoder_note(name: str, model: nn.Module, scheme: str | None) -> str:
    count = sum(site.quantized is not None for site in find_sites(model))
    return f"{name}: {count} layers are {scheme}, and it takes {model_bytes(model):,} bytes."


def _fusing_first(
    transformer: nn.Module, scheme: str | Plan | None, skip: Iterable[str] | str, switches: Switches
) -> AbstractContextManager[object]:
    """Where fusing renames layers, a plan needs their new names, and a scale for a whole tensor needs them joined."""
    if scheme is None or not (renames_siblings(transformer, switches) or isinstance(scheme, Plan)):
        return nullcontext()
    first = set()
    for group in sibling_sites(transformer, find_sites(transformer, skip)):
        if isinstance(scheme, Plan):
            parent = group[0].name.rpartition(".")[0]
            children = tuple(site.name.rpartition(".")[2] for site in group)
            if f"{parent}.{SIBLINGS.get(children)}" in scheme:
                first.add(group[0].name)
        elif not any(site.reason for site in group):
            first.add(group[0].name)
    if first and not switches.fuse:
        raise ThinbitError("fuse: is off, but the plan is for fused layers. Turn it on, or use another plan.")
    return fusing(transformer, lambda site: site.name in first)


def _plan_after(transformer: nn.Module, sites: Sequence[Site], wanted: Mapping[Site, Layer], *, changed: bool) -> Plan:
    if not wanted or (not changed and any(site.quantized for site in sites)):
        return Plan.of(transformer)
    return Plan(tuple(quantize.outcome(site, wanted.get(site)) for site in sites))


@contextmanager
def _restoring_step(transformer: nn.Module) -> Iterator[None]:
    """The model runs its own forward inside the block. After a failure it gets back the step that it had."""
    earlier = getattr(transformer, SWITCHES, None)
    detach(transformer)
    try:
        yield
    except BaseException as error:
        detach(transformer)
        if earlier is not None:
            attach(transformer, earlier)
        if is_out_of_memory(error):
            raise ThinbitError(
                f"out of memory ({first_line(error)}). The pipeline is unchanged. Free some memory, or give a smaller "
                "height and width in call_options."
            ) from error
        raise
