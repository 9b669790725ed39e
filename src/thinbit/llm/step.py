"""One call of a transformers language model with a cache."""

import inspect
from typing import Any

from torch import Tensor


def next_logits(model: Any, ids: Tensor, cache: Any) -> Tensor:
    """The logits after `ids`, whose keys and values go into `cache`."""
    # transformers has renamed the argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    logits: Tensor = model(input_ids=ids, use_cache=True, logits_to_keep=1, **{name: cache}).logits[:, -1]
    return logits
