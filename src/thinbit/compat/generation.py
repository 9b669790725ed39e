"""What transformers keeps private about generating."""

from typing import Any

from transformers import GenerationConfig


def has_static_step(model: Any) -> bool:
    """Whether its class says that a step decides nothing in Python, and can compute only the last logits."""
    return bool(model._can_compile_fullgraph and model._supports_logits_to_keep())


def own_settings(model: Any) -> set[str]:
    """The arguments of `generate` that the model's generation config sets."""
    known = vars(GenerationConfig()).keys() - {"transformers_version", "_from_model_config", "_commit_hash"}
    return known & set(model.generation_config.to_diff_dict())
