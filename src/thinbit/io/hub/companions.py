"""The files beside a model's weights, such as its tokenizer, processor and pooling, which a saved folder gets too."""

import glob
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from thinbit.io.folder import MANIFEST, PLAN, SHARD_INDEX, UNUSED, shard_files
from thinbit.io.hub.embedding import MODULES, module_folders
from thinbit.io.hub.huggingface import CONFIG, GENERATION_CONFIG, QUANTIZATION_FILES, TOKENIZER_FILES
from thinbit.io.staging import LITTER, matches

REPLACED = (
    *(CONFIG, GENERATION_CONFIG, MANIFEST, PLAN, SHARD_INDEX, UNUSED),
    *("model*.safetensors", "pytorch_model*.bin", "tf_model*.h5", "flax_model*.msgpack", "rust_model.ot"),
    *("*.index.json", "quant_config.json", "quantization_config.json", *QUANTIZATION_FILES),
)
"""The weights, and the files that describe them."""
NOT_CARRIED = (
    *("*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "*.mlpackage", "openvino*", "onnx", "coreml", "original", "metal"),
    *("*.safetensors", "consolidated*", "params.json", "adapter_config.json", "adapter_model.*", "recipe.yaml"),
    *("optimizer*", "scheduler.pt", "rng_state*", "training_args.bin", "trainer_state.json", "checkpoint-*"),
)
"""Other copies of the weights, which a server might open instead of ours, and the state of a training run."""
MAX_BYTES = 100 << 20
"""Of a file or subfolder. The modules of sentence-transformers may hold weights, and are carried at any size."""


def carry(source: str, origin: Path, folder: Path, *, tokenizer: bool) -> tuple[list[str], list[str]]:
    """Copies them from the folder or hub repository `source`, whose local files are in `origin`. Raises OSError.

    Returns what was copied, and notes on what was not. `tokenizer` says whether its files are wanted.
    """
    notes: list[str] = []
    left: list[str] = []
    if not Path(source).is_dir():
        try:
            left = _download(source, origin)
        except Exception:  # the hub's client has many errors, and so has the network under it
            notes = [f"The hub could not be asked for {source}'s other files, so only cached ones are carried."]
    sizes = {name: (origin / name).stat().st_size for name in _files(origin)}
    chosen, left_here = _choose(sizes, origin)
    left = left_here if Path(source).is_dir() else left
    chosen = [name for name in chosen if tokenizer or not matches(name, TOKENIZER_FILES)]
    for name in chosen:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin / name, folder / name)
    return chosen, notes + ([f"Not carried over from {source}: {', '.join(left)}."] if left else [])


def _choose(sizes: Mapping[str, int], origin: Path) -> tuple[list[str], list[str]]:
    """The files to carry, and the files and subfolders to name as left behind."""
    modules = module_folders(origin)
    shards = {shard.as_posix() for shard in shard_files(origin)} if (origin / SHARD_INDEX).is_file() else set()
    tops = {name: name.partition("/")[0] for name in sorted(sizes) if not _is_hidden(name)}
    totals = Counter[str]()
    for name, top in tops.items():
        totals[top] += sizes[name]

    def stays_behind(top: str) -> bool:
        is_model = f"{top}/{CONFIG}" in sizes or f"{top}/{MANIFEST}" in sizes
        return top not in modules and (is_model or matches(top, NOT_CARRIED) or totals[top] > MAX_BYTES)

    wanted = {name: top for name, top in tops.items() if not matches(top, REPLACED) and top not in shards}
    left = {top for top in set(wanted.values()) if stays_behind(top)}
    named = sorted(top for top in left if f"{top}/{MANIFEST}" not in sizes)  # an earlier output is no loss
    return [name for name, top in wanted.items() if top not in left], named


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or matches(part, (*LITTER, "__pycache__")) for part in name.split("/"))


def _files(origin: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(origin):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        paths = (Path(parent, name) for name in names)
        yield from (path.relative_to(origin).as_posix() for path in paths if path.is_file())


def _download(repository: str, snapshot: Path) -> list[str]:
    """Adds the files to carry to the hub's cache. Returns those that stay behind."""
    from huggingface_hub import hf_hub_download, model_info, snapshot_download

    info = model_info(repository, revision=snapshot.name, files_metadata=True, timeout=20)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    if MODULES in sizes:
        hf_hub_download(repository, MODULES, revision=snapshot.name)
    chosen, left = _choose(sizes, snapshot)
    if missing := [glob.escape(name) for name in chosen if not (snapshot / name).exists()]:
        snapshot_download(repository, revision=snapshot.name, allow_patterns=missing)
    return left
