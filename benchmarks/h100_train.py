"""Whole training steps on an H100: thinbit's recipes beside compiled bf16, liger-kernel and torchao.

Usage: python benchmarks/h100_train.py RESULTS.json ROW[:CASE,...]...

A row is MODEL/SEQUENCESxTOKENS, perhaps with /lora, /qlora or /trainer, as in llama-3.1-8b/2x1024/lora. MODEL may be a
config.json. Its cases are bf16 and fp8, or those given: any recipe, liger, torchao, or bf16-trees for torch.compile's
own CUDA graphs. Under /trainer, TOKENS is the longest sequence, and the shortest has 200. All use bf16 autocast and
fused AdamW, with float32 master weights or float32 adapters on a bf16 base.

bf16 and torchao have each block and the head with its loss compiled, and so has a model whose blocks thinbit does not
fuse. Their time is the better of that, and of the same step captured whole in one CUDA graph. For the smallest batches
the JSON has that time for a fused model too. Each case has a process of its own: they compile side by side on a model
of two blocks, and take turns to measure.
"""

import contextlib
import fcntl
import gc
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy

import thinbit
from thinbit.measure.timing import seconds
from thinbit.models.presets import find_config, instantiate
from thinbit.train.conversion import is_fused
from thinbit.train.loss import mean_loss

PEERS = ("bf16", "bf16-trees", "liger", "torchao")
WARM_STEPS, STEPS, TRAINER_STEPS = 2, 8, (8, 24)
CUDA = torch.device("cuda", 0)


class Row(NamedTuple):
    model: str
    sequences: int
    tokens: int
    mode: str

    @classmethod
    def of(cls, text: str) -> "Row":
        model, sequences, tokens, mode = re.fullmatch(r"(.+)/(\d+)x(\d+)/?(\w*)", text).groups()
        return cls(model, int(sequences), int(tokens), mode)


def build(row: Row, case: str, blocks: int | None = None) -> Any:
    fields = find_config(row.model).to_dict() | {"use_cache": False}
    if blocks:
        fields["num_hidden_layers"] = blocks
        if fields.get("layer_types"):  # one of each type
            fields["layer_types"] = [fields["layer_types"][0], min(fields["layer_types"])]
    config, adapted = type(find_config(row.model)).from_dict(fields), row.mode.endswith("lora")
    model = instantiate(config, torch.bfloat16 if adapted else torch.float32, CUDA).requires_grad_(True).train()
    if row.mode == "qlora" and case not in PEERS:
        thinbit.quantize(model, "int4", skip="lm_head", search=False)
    if adapted:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).get_base_model()
    if case not in PEERS:
        thinbit.train.convert(model, case)
        if not is_fused(model):
            compile_peer(model, case, dynamic=row.mode == "trainer")
    elif case == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    else:
        compile_peer(model, case, dynamic=row.mode == "trainer")
    return model


def compile_peer(model: Any, case: str, *, dynamic: bool) -> None:
    if case == "torchao":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model, module_filter_fn=lambda layer, _: min(layer.weight.shape) > 256)
    if dynamic:  # cuDNN would build a plan for every length, which takes several times as long as the step
        torch.backends.cuda.enable_cudnn_sdp(False)
    mode = "reduce-overhead" if case == "bf16-trees" else None
    for block in model.model.layers:
        block.compile(dynamic=dynamic, mode=mode)
    compiled_loss = torch.compile(head_loss, dynamic=dynamic, mode=mode)

    def forward(input_ids: Tensor, labels: Tensor, attention_mask: Tensor | None = None) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        hidden = model.model(input_ids, attention_mask).last_hidden_state
        return transformers.modeling_outputs.CausalLMOutput(compiled_loss(hidden, model.lm_head.weight, labels))

    model.forward, model.compiled_loss = forward, compiled_loss


def head_loss(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return cross_entropy((hidden.flatten(0, 1) @ head.t()).float(), targets.flatten())


def step_of(model: Any, loss_of: Callable[[], Tensor], *, capturable: bool = False) -> Callable[[], None]:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True, capturable=capturable)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def captured_step(model: Any, ids: Tensor) -> Callable[[], None]:
    """During a capture transformers would make masks that it otherwise skips. So its arguments are recorded first."""
    body, calls = model.model, []
    hooks = [each.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True) for each in body.layers]
    with torch.autocast("cuda", torch.bfloat16):
        body(ids)
    calls = [(block, options) for block, _, options in calls]
    for hook in hooks:
        hook.remove()

    def loss_of() -> Tensor:
        hidden = body.embed_tokens(ids)
        for block, options in calls:
            hidden = block(hidden, **options)
        if hasattr(model, "compiled_loss"):
            return model.compiled_loss(body.norm(hidden), model.lm_head.weight, ids)
        return mean_loss(body.norm(hidden), model.lm_head, ids.roll(-1, 1), 0.0, {})

    step = step_of(model, loss_of, capturable=True)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda _=step: graph.replay()


def milliseconds(step: Callable[[], None]) -> float:
    """As in real training, the host does not wait between steps."""
    for _ in range(WARM_STEPS):
        step()
    release()
    step()
    torch.cuda.reset_peak_memory_stats()
    return seconds(lambda: [step() for _ in range(STEPS)], CUDA) / STEPS * 1e3


def under_trainer(model: Any, row: Row, steps: tuple[int, int]) -> dict[str, float]:
    """Steps after the first few are timed. Padding does not count as tokens."""
    lengths = torch.randint(
        200, row.tokens + 1, (sum(steps), row.sequences), generator=torch.Generator().manual_seed(0)
    )
    marks = []

    def collate(indices: list[int]) -> dict[str, Tensor]:
        mask = torch.arange(int(lengths[indices[0]].max())) < lengths[indices[0], :, None]
        ids = torch.randint(model.config.vocab_size, mask.shape)
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, _: object, state: Any, *__: object, **___: object) -> None:
            if state.global_step in (steps[0], sum(steps)):
                torch.cuda.synchronize()
                marks.append(time.perf_counter())

    class InOrder(torch.utils.data.IterableDataset):
        def __iter__(self) -> Any:
            return iter(range(len(lengths)))

    settings = {"per_device_train_batch_size": 1, "max_steps": sum(steps), "bf16": True, "save_strategy": "no"}
    settings |= {
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "accelerator_config": {"dispatch_batches": False},
    }
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **settings)
        transformers.Trainer(model, arguments, collate, InOrder(), callbacks=[Clock()]).train()
    return {"ms": (marks[1] - marks[0]) / steps[1] * 1e3, "tokens": float(lengths[steps[0] :].sum()) / steps[1]}


def kernel_times(step: Callable[[], None]) -> dict[str, list[float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(step, CUDA)
    times, counts = Counter(), Counter()
    for event in profile.key_averages():
        times[event.key[:110]] += event.device_time_total / 1e3
        counts[event.key[:110]] += event.count
    return {name: [round(total, 2), counts[name]] for name, total in times.most_common(45) if total}


def measure(row: Row, case: str, *, warm_up: bool = False) -> dict[str, Any]:
    model = build(row, case, 2 if warm_up else None)
    ids = torch.randint(model.config.vocab_size, (row.sequences, row.tokens), device=CUDA)
    if row.mode == "trainer":
        torch.cuda.reset_peak_memory_stats()
        return under_trainer(model, row, (1, 1) if warm_up else TRAINER_STEPS) | memory()
    step = step_of(model, lambda: model(input_ids=ids, labels=ids).loss)
    if warm_up:
        with torch.autocast("cuda", torch.bfloat16):
            few = ids if hasattr(model, "compiled_loss") else ids[: max(1, 4096 // row.tokens)]
            loss = model(input_ids=few, labels=few).loss
        loss.backward()
        return {}
    release()
    result = {"ms": milliseconds(step), "tokens": ids.numel(), **memory()}
    if case not in PEERS:
        result["kernels"] = kernel_times(step)
    if (
        case not in ("liger", "bf16-trees")
        and result["peak_gb"] < 55
        and (hasattr(model, "compiled_loss") or ids.numel() <= 2048)
    ):
        del step
        release()
        result |= {"uncaptured_ms": result["ms"], "captured_ms": milliseconds(captured_step(model, ids))}
        if hasattr(model, "compiled_loss"):
            result["ms"] = min(result["ms"], result["captured_ms"])
    return result


def memory() -> dict[str, float]:
    """What is reserved also counts the temporaries of CUDA graphs."""
    return {"peak_gb": torch.cuda.max_memory_allocated() / 1e9, "reserved_gb": torch.cuda.max_memory_reserved() / 1e9}


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def child(text: str, case: str) -> None:
    with (Path(tempfile.gettempdir()) / "thinbit-train.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with contextlib.suppress(torch.OutOfMemoryError):  # beside the others. It then compiles in its turn.
            measure(Row.of(text), case, warm_up=True)
        release()
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            result = measure(Row.of(text), case)
            print(json.dumps({"row": text, "case": case, **result}), flush=True)
            print("measured", text, case, result | {"kernels": None}, file=sys.stderr, flush=True)
        finally:
            release()
            fcntl.flock(lock, fcntl.LOCK_UN)  # forked compile workers would keep it


def main(results: Path, rows: list[str]) -> None:
    cases = [
        (text, case)
        for text, _, given in (each.partition(":") for each in rows)
        for case in (given or "bf16,fp8").split(",")
    ]
    children = [subprocess.Popen([sys.executable, __file__, "--case", *each], stdout=subprocess.PIPE) for each in cases]
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for (text, case), process in zip(cases, children, strict=True):
        lines = [line for line in process.communicate()[0].splitlines() if line.startswith(b'{"row"')]
        if not lines:
            print(f"{text:32}{case:9}failed", flush=True)
            continue
        result = found[text, case] = json.loads(lines[0])
        peer = found.get((text.replace("qlora", "lora"), "bf16"), result)
        print(
            f"{text:32}{case:9}{result['tokens'] / result['ms'] * 1e3:9,.0f} tok/s, {result['ms']:6.1f} ms, "
            f"{peer['ms'] / result['ms']:.2f}x; {result['peak_gb']:.1f} GB, {result['reserved_gb']:.1f} reserved",
            flush=True,
        )
        results.write_text(json.dumps(list(found.values()), indent=1))


if __name__ == "__main__":
    if sys.argv[1] == "--case":
        child(*sys.argv[2:])
    else:
        main(Path(sys.argv[1]), sys.argv[2:])
