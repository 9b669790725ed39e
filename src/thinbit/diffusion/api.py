"""`optimize`: checks the request, then quantizes and attaches the fused step, all or nothing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from thinbit.autotune.arguments import check_numbers, open_sites, read_schemes
from thinbit.autotune.pipeline import write_plan
from thinbit.autotune.search import choices_of
from thinbit.autotune.subject import Clock
from thinbit.diffusion import auto
from thinbit.diffusion.attach import ATTENTIONS, Switches, attach, attention_refusal, detach, has_fused_step
from thinbit.diffusion.images import Comparison, image_path, plan_images, record_psnr
from thinbit.diffusion.target import Target, block_sites, open_target, sparse_twin, sparsified
from thinbit.diffusion.watch import drop_leftover_forwards
from thinbit.errors import ThinbitError, first_line, is_out_of_memory, located, suggestion
from thinbit.files import StrPath
from thinbit.formats.schemes import Scheme, parse
from thinbit.measure.batches import read_batches
from thinbit.nn import quantize
from thinbit.nn.fuse import SIBLINGS, fusing, sibling_sites
from thinbit.nn.plan import ATTRIBUTE, Layer, Plan, describe
from thinbit.nn.sites import Site, find_sites, listed, model_bytes

SWITCHES = "_thinbit_switches"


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
        fuse: Joins q/k/v. PixArt and FLUX.1 also get fused norms and quantization, and reuse prompt-only work.
        compile: A CUDA graph for PixArt and FLUX.1, and `torch.compile` for other blocks. The default is on for CUDA.
        sparsify: Prunes the blocks' weights to 2:4. "auto" does so only where the budget allows.
        attention: "torch", "thinbit" or "8bit". "auto" takes the plan's, or else the fastest that keeps 16 bits.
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
    transformer. A call that fails leaves the pipeline as it was.
    """
    found = open_target(target)
    transformer = found.transformer
    limit = auto.BUDGET if budget is None else budget
    check_numbers(budget=limit, time_limit=time_limit)
    clock = Clock(time_limit)
    skip = listed(skip)
    drop_leftover_forwards(transformer)
    searching = isinstance(scheme, str) and scheme.strip().lower() == "auto"
    compile = found.device.type == "cuda" if compile is None else compile
    for name, flag in (("fuse", fuse), ("compile", compile), ("sparsify", sparsify)):
        if not isinstance(flag, bool):
            raise ThinbitError(f"{name}: expected True or False, got {flag!r}.")
    stored = None if searching else _stored_attention(transformer, scheme)
    switches, notes = _with_attention(transformer, Switches(fuse=fuse, compile=compile), attention, stored)
    if searching:
        found.check_measurable()
        candidates = _candidates(schemes, found, sparsify=sparsify)
        open_sites(transformer, block_sites(transformer, skip))
        batches = None if inputs is None else read_batches(inputs)
        if batches is None and found.pipeline is None:
            raise ThinbitError("inputs: 'auto' needs real denoising steps. Pass the whole pipeline, or inputs=[...].")
    else:
        _refuse_given("is for the scheme 'auto'", budget=budget, schemes=schemes, time_limit=time_limit, inputs=inputs)
        scheme = _checked(scheme, sparsify=sparsify)
        find_sites(transformer, skip)
    if found.pipeline is None:
        _refuse_given("needs the whole pipeline", prompts=prompts, call_options=call_options, images=images)
    encoders = {} if text_encoder is None else _encoder_layers(found, text_encoder)
    encoder_choices, _ = quantize.choose({site: row for _, rows in encoders.values() for site, row in rows.items()})
    path = None if images is None else image_path(images)
    generates = (searching and inputs is None) or any(given is not None for given in (prompts, call_options, images))
    requests = plan_images(found.pipeline, found.device, prompts, call_options) if generates else None

    with _restoring_step(transformer), ExitStack() as undo:
        comparison = Comparison(requests, images=path is not None) if requests else None
        undo.enter_context(_fusing_first(transformer, scheme, skip, fuse=fuse))
        sites = block_sites(transformer, skip) if isinstance(scheme, str) else find_sites(transformer, skip)
        if searching:
            steps = auto.Steps.of(requests.record(transformer) if requests and not batches else [batches or []])
            analysis, decision, switches = auto.search(
                transformer, sites, steps, switches, schemes=candidates, budget=limit, clock=clock
            )
            undo.enter_context(quantize.applying(choices_of(decision.chosen.assignment) | encoder_choices))
            plan = write_plan(analysis, decision)
        else:
            wanted = {} if scheme is None else quantize.match(scheme, sites)
            choices, kept = quantize.choose(wanted)
            undo.enter_context(quantize.applying(choices | encoder_choices))
            plan = _plan_after(transformer, sites, wanted, changed=bool(choices))
            notes += kept
        chosen = stored if switches.attention == "auto" else switches.attention
        if not searching and chosen != plan.attention:  # what was measured no longer applies
            plan = Plan(plan.layers)

        if fuse and not has_fused_step(transformer):  # as `attach` would, but with a way back
            undo.enter_context(fusing(transformer))
        notes += [*attach(transformer, switches), *found.notes()]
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
        layers = describe(find_sites(transformer), plan).layers  # some may have been fused since
        plan = Plan(layers, plan.result, plan.notes, chosen)

    for model, rows in encoders.values():
        setattr(model, ATTRIBUTE, Plan(tuple(quantize.outcome(site, row) for site, row in rows.items())))
    setattr(transformer, ATTRIBUTE, plan)
    setattr(transformer, SWITCHES, switches)
    record_psnr(transformer, psnr)
    return replace(plan, notes=(*plan.notes, *notes))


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


def _stored_attention(transformer: nn.Module, scheme: object) -> str | None:
    plan = getattr(transformer, ATTRIBUTE, None) if scheme is None else scheme
    return plan.attention if isinstance(plan, Plan) else None


def _with_attention(
    transformer: nn.Module, switches: Switches, asked: object, stored: str | None
) -> tuple[Switches, list[str]]:
    """An attention that the call names must run. A plan's may come from another machine, so it only gets a note."""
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
    transformer: nn.Module, scheme: str | Plan | None, skip: Iterable[str] | str, *, fuse: bool
) -> AbstractContextManager[object]:
    """Where fusing renames layers, a plan needs their new names, and a scale for a whole tensor needs them joined."""
    if scheme is None or (has_fused_step(transformer) and not isinstance(scheme, Plan)):
        return nullcontext()
    first = set()
    for group in sibling_sites(transformer, find_sites(transformer, skip)):
        if isinstance(scheme, Plan):
            parent = group[0].name.rpartition(".")[0]
            children = tuple(site.name.rpartition(".")[2] for site in group)
            if f"{parent}.{SIBLINGS.get(children)}" in scheme:
                first.add(group[0].name)
        elif fuse and not any(site.reason for site in group):
            first.add(group[0].name)
    if first and not fuse:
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
