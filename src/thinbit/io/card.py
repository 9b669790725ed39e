"""The model card of a saved folder: what thinbit did and measured, above the source's own card."""

import re
from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import yaml

from thinbit.nn.plan import Plan, Result

CARD = "README.md"
START, END = "<!-- thinbit -->", "<!-- /thinbit -->"
WEIGHT_FILES = ("*.safetensors", "*.gguf")
UNMEASURED = "Speed and error were not measured. `thinbit tune` measures both, and `thinbit eval` the error."


def write_card(folder: Path, plan: Plan, manifest: Mapping[str, Any]) -> None:
    """Raises OSError."""
    path, source = folder / CARD, manifest["source"]
    metadata, earlier = _split(path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else "")
    tags = metadata.get("tags") or []
    metadata["tags"] = [*(tag for tag in (tags if isinstance(tags, list) else [tags]) if tag != "thinbit"), "thinbit"]
    if source and not Path(source).is_absolute():  # a folder's path means nothing to another reader
        metadata |= {"base_model": source, "base_model_relation": "quantized"}
    stored = sum(file.stat().st_size for pattern in WEIGHT_FILES for file in folder.rglob(pattern))
    paragraphs = [
        f"{START}\n# Quantized with thinbit",
        f"{_opening(manifest)} Its weights take {stored / 1e6:,.1f} MB on disk.",
        _schemes(plan),
        _measured(plan.result) if plan.result else UNMEASURED,
        f"The rest of this card is the source's, and describes the float model.\n{END}" if earlier else END,
    ]
    header = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    path.write_text(
        f"---\n{header}---\n\n" + "\n\n".join(filter(None, [*paragraphs, earlier])) + "\n", "utf-8", "surrogateescape"
    )


def _opening(manifest: Mapping[str, Any]) -> str:
    if manifest.get("layout") == "gguf":
        return "Run `model.gguf` with llama.cpp or Ollama."
    if manifest.get("served"):
        return "Run it with `vllm serve`, or open it with `thinbit.load`."
    return "Open it with `thinbit.load`."


def _split(card: str) -> tuple[dict[str, object], str]:
    """Its metadata, and its text without what an earlier save added. A header that is not metadata stays text."""
    header = re.match(r"\s*---\n(.*?)\n---\n", card, re.DOTALL)
    try:
        metadata = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError:
        metadata = None
    if header and isinstance(metadata, dict):
        card = card[header.end() :]
    text = re.sub(f"{START}.*?{END}", "", card, flags=re.DOTALL).strip("\n")
    return metadata if isinstance(metadata, dict) else {}, text


def _schemes(plan: Plan) -> str:
    layers, weights = Counter[str](), Counter[str]()
    for layer in plan:
        layers[layer.scheme] += 1
        weights[layer.scheme] += prod(layer.shape)
    rows = [f"| `{scheme}` | {layers[scheme]} |" for scheme, _ in weights.most_common()]
    table = "\n".join(["| Scheme | Layers |", "|---|---|", *rows])
    return f"{table}\n\nThe weights were calibrated on data." if plan.calibrated else table


def _measured(result: Result) -> str:
    rows = [("Size in memory, MB", f"{result.float_bytes / 1e6:,.1f}", f"{result.bytes / 1e6:,.1f}")]
    if result.seconds and result.float_seconds:
        tuned = f"{result.seconds * 1e3:,.2f} ({result.float_seconds / result.seconds:.2f}x the speed)"
        rows.append(("One run of the workload, ms", f"{result.float_seconds * 1e3:,.2f}", tuned))
    if result.error is not None:
        budget = "" if result.budget is None else f" (budget {result.budget:g})"
        rows.append((f"Error on unseen inputs ({_plain(result.metric)})", "0", f"{result.error:.3g}{budget}"))
    table = "\n".join(f"| {' | '.join(row)} |" for row in [("", "Float", "This model"), ("---",) * 3, *rows])
    return f"Measured with thinbit's kernels on {_plain(result.device)}:\n\n{table}"


def _plain(text: str) -> str:
    """Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))
