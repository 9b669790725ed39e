"""What is trained: a model, its step and its optimizer, in a form that can cross into a child process."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, explained, first_line, refusing, suggestion
from thinbit.files import StrPath, as_path
from thinbit.io.hub.huggingface import CONFIG, is_pretrained
from thinbit.train.optimizer import AdamW

Model = StrPath | nn.Module | Callable[[], nn.Module]
Step = Callable[[Any, int, int, torch.device], Tensor]
Optimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
STEP = "step(model, micro_batch, context, device)"
LEARNING_RATE = 3e-4


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str | None = None
    config: Any = None
    """Of a causal language model, which gets random weights."""
    model: nn.Module | Callable[[], nn.Module] | None = None
    step: Step | None = None
    optimizer: Optimizer | None = None

    def modules(self) -> list[str]:
        """The libraries that a child will need."""
        if self.config is not None:
            return ["thinbit.models.presets", type(self.config).__module__.replace("configuration_", "modeling_")]
        return [name for name in list(sys.modules) if name.startswith("transformers.models.") and ".modeling_" in name]

    def build(self, device: torch.device, *, lora: bool = False) -> nn.Module:
        if self.config is not None:
            from thinbit.models.presets import instantiate

            model = instantiate(self.config, torch.bfloat16 if lora else torch.float32, device).requires_grad_(True)
        elif isinstance(self.model, nn.Module):
            model = self.model
        else:
            assert self.model is not None
            with refusing("model: its function fails", "It must take no arguments, and return an nn.Module."):
                model = self.model()
        if not isinstance(model, nn.Module):
            raise ThinbitError(f"model: its function returned {type(model).__name__}. Return an nn.Module.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ThinbitError("model: has no parameter that requires a gradient. Call requires_grad_() on it.")
        if self.step is None and not has_loss_function(model):
            raise ThinbitError(f"step: is needed for a {type(model).__name__}. Give a function {STEP} -> loss.")
        return model.to(device).train()

    def loss(self, model: nn.Module, micro_batch: int, context: int, device: torch.device) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            loss = (self.step or _next_token_loss)(model, micro_batch, context, device)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ThinbitError("step: must return the loss, as a tensor of one element that requires a gradient.")
        return loss

    def make_optimizer(self, model: nn.Module, *, bf16_state: bool = False) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.optimizer:
            return self.optimizer(parameters)
        if bf16_state:
            return AdamW(parameters, lr=LEARNING_RATE)
        return torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)


def has_loss_function(model: Any) -> bool:
    return is_pretrained(model) and bool(model.can_generate())


def subject_of(model: Model, step: Step | None, optimizer: Optimizer | None) -> Subject:
    if step is not None:
        _check_call("step", step, 4, f"{STEP} that returns the loss")
    if optimizer is not None:
        _check_call("optimizer", optimizer, 1, "that takes the parameters and returns an optimizer")
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        return Subject(name=name, config=_config(name), step=step, optimizer=optimizer)
    if not isinstance(model, nn.Module):
        _check_call("model", model, 0, "without arguments that builds it, an nn.Module, or a name")
    return Subject(model=model, step=step, optimizer=optimizer)


def _next_token_loss(model: Any, micro_batch: int, context: int, device: torch.device) -> Tensor:
    tokens = torch.randint(model.config.get_text_config().vocab_size, (micro_batch, context), device=device)
    loss: Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss


def _check_call(name: str, function: Any, arguments: int, description: str) -> None:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError as error:
        raise ThinbitError(f"{name}: {first_line(error)}. Give a function {description}.") from error
    except ValueError:  # a function in C may have no signature
        pass


def _config(name: str) -> Any:
    from huggingface_hub import hf_hub_download

    from thinbit.models.presets import BUILT_IN, find_config

    config, path = find_config(name), as_path(name or "./")
    if config is not None:
        return config
    if name and (path / CONFIG).is_file():
        return find_config(str(path / CONFIG))
    advice = f"Give a hub name, a {CONFIG}, or one of {', '.join(BUILT_IN)}."
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ThinbitError(f"{name or 'MODEL'}: has no {CONFIG}. {advice}")
    advice = f"{suggestion(name.lower(), BUILT_IN)} Check the name, the network and your login.".lstrip()
    with explained(f"{name}: is neither a file nor a model that the hub gave us", advice):
        return find_config(hf_hub_download(name, CONFIG))
