"""Peak memory and time of `thinbit quantize` on random bfloat16 checkpoints of 0.7 and 7 GB.

Usage: python benchmarks/cpu_streaming.py FOLDER [FLAG...]
FOLDER needs 12 GB. The flags go to the command. Prints JSON Lines.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS = (5, 75)
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}


def write(folder: Path, layers: int) -> None:
    """TinyLlama's layers, in shards of 2 GB."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SIZES, num_hidden_layers=layers, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    values, files, total = (0.02 * torch.randn(max(map(math.prod, shapes.values())))).bfloat16(), {}, 0
    for name, shape in shapes.items():
        files[name], total = f"model-{total // 2_000_000_000}.safetensors", total + 2 * math.prod(shape)
    for file in set(files.values()):
        own = {
            name: values[: math.prod(shape)].view(shape).clone()
            for name, shape in shapes.items()
            if files[name] == file
        }
        save_file(own, folder / file, {"format": "pt"})
    sizes = {"total_size": total, "largest": values.nbytes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": sizes, "weight_map": files}))


def measure(root: Path, layers: int, flags: list[str]) -> dict[str, object]:
    """This process stays small, since a child's peak starts from its parent's size."""
    subprocess.run([sys.executable, __file__, "--write", root / "float", str(layers)], check=True)
    sizes = json.loads((root / "float/model.safetensors.index.json").read_text())["metadata"]
    command = [sys.executable, "-m", "thinbit", "quantize", root / "float", "--out", root / "out", *flags]
    start, child = time.monotonic(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return {
        "checkpoint_gb": round(sizes["total_size"] / 1e9, 2),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "allowed_gb": round(1 + 3 * sizes["largest"] / 1e9, 2),
        "seconds": round(time.monotonic() - start, 1),
        "flags": flags,
    }


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        write(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        for count in LAYERS:
            with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
                print(json.dumps(measure(Path(folder), count, sys.argv[2:] or ["--scheme", "int8"])), flush=True)
