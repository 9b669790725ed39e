"""The library names its own arguments. On the command line, a message must name the flags."""

import re

FLAGS = {
    "max_bytes": "--max-size",
    "bits": "--bits",
    "time_limit": "--time-limit",
    "skip": "--skip",
    "kv_cache": "--kv-cache",
    "max_new_tokens": "--new-tokens",
    "temperature": "--temperature",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "ids": "MODEL",
}
PIPELINE_FLAGS = {
    "text_encoder": "--text-encoder",
    "prompts": "--prompt",
    "call_options": "--call-option",
    "images": "--images",
}
OWN_FLAGS = {
    "tune": PIPELINE_FLAGS,
    "quantize": PIPELINE_FLAGS,
    "bench": PIPELINE_FLAGS,
    "generate": {"max_new_tokens": "--max-new-tokens", "ids": "--prompt"},
    "train-tune": {
        "micro_batches": "--micro-batch",
        "contexts": "--context",
        "precisions": "--precision",
        "tokens": "--tokens",
        "price": "--price",
        "trial_timeout": "--trial-timeout",
        "max_memory": "--max-memory",
        "peak_tflops": "--peak-tflops",
        "device": "--device",
        "repo": "--push-to-hub",
    },
}
FP8_ADVICE = ", or pass kv_cache='fp8' to the Generator"
# Inside a sentence, only a name with an underscore is surely an argument, and only if it is no part of a path.
NAME = re.compile(r"^\w+(?=:)|(?<= )\w+_\w+(?=[.,]?(?: |$))")


def with_flags(message: str, command: str) -> str:
    flags = FLAGS | OWN_FLAGS.get(command, {})
    message = message.replace(FP8_ADVICE, ", or pass --kv-cache fp8" if command in ("generate", "bench") else "")
    message = message.replace("fresh=True", "--fresh")
    message = message.replace("call_options={...}", "--call-option NAME=VALUE").replace("prompts=[...]", "--prompt")
    return NAME.sub(lambda name: flags.get(name[0], name[0]), message).replace("skip=[...]", "--skip NAME")
