"""A sweep's results as text."""

import textwrap
from typing import Any

from thinbit.nn.plan import format_table
from thinbit.train.recipes import PLAIN
from thinbit.train.sweep.prepare import LORA_RANK, PARTLY_EAGER
from thinbit.train.sweep.results import FORMULA, Results, Status, Trial, fastest, noise

HEADINGS = (
    *("precision", "context", "micro-batch", "checkpointing", "tok/s", "step, ms", "TFLOP/s"),
    *("MFU", "no attention", "peak, GB", "warm-up, s", "note"),
)
PEAK_SOURCES = {
    "rated": "the card's rated dense bf16 rate",
    "given": "as given",
    "measured": "measured here with a large GEMM, since the device's rated peak is not known",
}
STAGES = {"start": "to start", "trials": "for the trials"}
STAGES |= {"max_autotune": "for max-autotune", "products": "for the GEMMs"}
NOTHING_CONVERTED = "converts no layer, so it computes in bf16"


def lines(results: Results) -> list[str]:
    sections = [
        [title(results)],
        format_table([HEADINGS, *(_row(t, results) for t in results.trials + results.winners_retries)], range(1, 11)),
        [*_method(results), *_notes(results), *_time(results)],
        _gemms(results),
        _winner(results),
        _costs(results),
        ["To apply it:", "", *textwrap.indent(results.code, "    ").splitlines()] if results.code else [],
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def title(results: Results) -> str:
    model, devices = results.survey["model"], results.settings.world_size
    count = f"{devices} x " if devices > 1 else ""
    return f"{model['name']}, {_short(model['parameters'])} parameters, on {count}{results.survey['key']['device']}"


def why(trial: Trial) -> str:
    return ": ".join(filter(None, [trial.status, trial.reason]))


def _row(trial: Trial, results: Results) -> list[str]:
    notes = [
        why(trial) if not trial.ok else "",
        NOTHING_CONVERTED if trial.converted_layers == 0 else "",
        "emulated" if trial.emulated and trial.ok else "",
        "partly uncompiled" if PARTLY_EAGER in trial.notes else "",
        "max-autotune" if trial.max_autotune else "",
        "again" if trial in results.retries and not trial.max_autotune else "",
        "winner" if trial is results.best else "",
    ]
    return [
        trial.setup,
        str(trial.context),
        str(trial.micro_batch),
        "yes" if trial.checkpointing else "",
        _number(trial.tokens_per_second, ",.0f"),
        _number(trial.step_seconds, ",.1f", 1e3),
        _number(trial.tflops, ".3g" if (trial.tflops or 0) < 100 else ",.0f"),
        _number(trial.mfu, ".1%"),
        _number(trial.mfu_without_attention, ".1%"),
        _number(trial.peak_bytes, ".2f", 1e-9),
        _number(trial.warmup_seconds, ".1f"),
        "; ".join(filter(None, notes)),
    ]


def _method(results: Results) -> list[str]:
    peak, counts = results.survey["peak"], [(c, results.arithmetic(c)) for c in results.settings.contexts]
    flops = [
        f"{_short(count['weight_flops'])} + {_short(count['attention_flops'])} at context {context}"
        for context, count in counts
        if count and results.flops(context)
    ]
    return [
        FORMULA,
        *([f"Here they are {', '.join(flops)}."] if flops else []),
        f"The peak of every row is {peak['tflops']:.4g} TFLOP/s, {PEAK_SOURCES[peak['source']]}.",
    ]


def _notes(results: Results) -> list[str]:
    trials, model, settings = results.trials, results.survey["model"], results.settings
    notes = [*results.notes, *(f"{t.setup}: {note}" for t in trials + results.winners_retries for note in t.notes)]
    if settings.device_type == "cpu":
        notes.append("On a CPU, bf16 may lack instructions and fp8 is emulated, so their order says nothing of a GPU.")
    if model["frozen_parameters"]:
        notes.append("Frozen weights need no gradient, so the formula overstates this model's FLOPs.")
    if "lora" in settings.methods:
        notes.append(f"LoRA has rank {LORA_RANK} on all linear layers but the head. It counts 4 x multiplied weights.")
    if any(results.flops(context) == 0 for context in settings.contexts):
        notes.append("Some rows have no TFLOP/s or MFU: torch's counter knows none of the step's operations.")
    if not model["stacks"] and any(trial.status == Status.OUT_OF_MEMORY for trial in trials):
        notes.append("Checkpointing was not tried: the model has no list of blocks.")
    if not settings.compile:
        notes.append("Compiling is off, so max-autotune was not tried.")
    if results.resumed:
        notes.append(f"{results.resumed} of the rows come from an earlier run.")
    if missing := sum(trial.status == Status.NOT_RUN for trial in trials):
        notes.append(f"The time limit left {missing} of the rows untried. With the same output, a new run resumes.")
    return list(dict.fromkeys(notes))


def _time(results: Results) -> list[str]:
    parts = [f"{seconds:,.0f} s {STAGES[stage]}" for stage, seconds in results.stage_seconds.items()]
    return [f"This run took {', '.join(parts)}."] if parts else []


def _gemms(results: Results) -> list[str]:
    products, best = results.products, results.best
    if not (products and best and results.settings.products):
        return []
    rows = products["rows"]
    backends = list(dict.fromkeys(name for row in rows for name in row["microseconds"]))
    table = [["layer", "calls", "GEMM", "M x K x N", *backends]]
    for row in rows:
        times = [_number(row["microseconds"].get(name), ",.1f") for name in backends]
        table.append([row["layer"], str(row["calls"]), row["product"], " x ".join(map(str, row["shape"])), *times])
    refusals = {name: reason for row in rows for name, reason in row["refusals"].items()}
    heading = f"Microseconds for each GEMM at {products['of']['tokens']:,} tokens, without quantization:"
    return [
        *([heading, *format_table(table, [1, *range(3, len(table[0]))])] if backends else []),
        *(f"{name} could not run some GEMMs: {reason}." for name, reason in refusals.items()),
        *([f"Not all GEMMs were timed: {products['unfinished']}."] if products["unfinished"] else []),
    ]


def _winner(results: Results) -> list[str]:
    best, winner, retries = results.best, fastest(results.trials), results.winners_retries
    if best is None or winner is None:
        return []
    found = [f"Winner: {_verdict(best, results)}."]
    for context in results.settings.contexts:
        if context != best.context and (other := fastest(t for t in results.trials if t.context == context)):
            found.append(f"At context {context}: {_verdict(other, results)}.")
    if other := fastest(t for t in results.trials if t.lora != best.lora):
        found.append(f"{'With LoRA' if other.lora else 'Training all weights'}: {_verdict(other, results)}.")
    if failed := [trial for trial in retries if not trial.ok]:
        found.append(f"max-autotune is not kept ({why(failed[0])}).")
    elif retries:
        runs = [winner, *retries[1:]]
        gain = retries[0].speed / max(run.speed for run in runs) - 1
        kept = "kept" if best.max_autotune else "not kept"
        found.append(f"max-autotune is {kept}: {gain:+.1%}, with noise of {noise(retries[0], runs):.1%}.")
    return found


def _verdict(trial: Trial, results: Results) -> str:
    text = f"{trial.point}{', emulated' * trial.emulated}, at {trial.speed:,.0f} tok/s"
    if trial.converted_layers == 0:
        return f"{text}. That recipe {NOTHING_CONVERTED}"
    plain = fastest(t for t in results.trials if (t.precision, t.context, t.lora) == (PLAIN, trial.context, trial.lora))
    return f"{text}, {trial.speed / plain.speed:.2f}x the best bf16" if plain and trial.precision != PLAIN else text


def _costs(results: Results) -> list[str]:
    costs, price, devices = results.costs(), results.settings.price, results.settings.world_size
    if not costs:
        return []
    rate = f"at ${price:g} per device-hour" + (f" for {devices} devices" if devices > 1 else "") if price else ""
    rows = []
    for tokens, hours, dollars in map(dict.values, costs):
        amount = "" if dollars is None else f"${dollars:,.{0 if dollars >= 100 else 2}f}"
        rows.append([_short(tokens), format(hours, ",.1f" if hours >= 1 else ".2g"), amount])
    return format_table([["tokens", "hours", f"cost {rate}"], *rows], right=(0, 1))


def _number(value: Any, style: str, factor: float = 1) -> str:
    return "" if value is None else format(value * factor, style)


def _short(count: float) -> str:
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{count / scale:.4g}{unit}"
    return f"{count:.4g}"
