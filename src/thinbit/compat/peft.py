"""Monkeypatches of peft, which has no hooks for other libraries' layers. peft must be imported already."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

Factors = Callable[[], Iterator[tuple[Tensor, Tensor]]]
"""For each active adapter, two stacks of matrices whose product is its update. A matrix's are stacks of one."""
StateFilter = Callable[[nn.Module, dict[str, Tensor]], dict[str, Tensor]]


def around_injection(context: Callable[[nn.Module], AbstractContextManager[object]]) -> None:
    """Every adapter is added to a model inside `context(model)`."""
    from peft.tuners.tuners_utils import BaseTuner

    def inject(stock: Any, tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with context(model):
            return stock(tuner, model, *args, **kwargs)

    _wrap(BaseTuner, "inject_adapter", inject)


def instead_of_parametrizing(adapting: Callable[[nn.Module, str, Factors], object]) -> None:
    """For `target_parameters`. `adapting` returns the context for one forward, or None to leave it to peft."""
    from peft.tuners.lora import layer

    def activate(stock: Any, wrapper: Any, adapters: Sequence[str]) -> Any:
        factors = functools.partial(_factors, wrapper, adapters)
        return adapting(wrapper.get_base_layer(), wrapper.parameter_name, factors) or stock(wrapper, adapters)

    _wrap(getattr(layer, "ParamWrapper", None), "_activate_lora", activate)


def before_training_whole(prepare: Callable[[nn.Module], None]) -> None:
    """`prepare` may change the copy that `modules_to_save` trains."""
    from peft.utils.other import ModulesToSaveWrapper

    def update(stock: Any, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        is_plain = all(each.is_floating_point() for each in wrapper.original_module.parameters())
        if not is_plain and adapter_name not in wrapper.modules_to_save and not kwargs.get("tied_module"):
            wrapper.modules_to_save[adapter_name] = copy.deepcopy(wrapper.original_module)
            prepare(wrapper.modules_to_save[adapter_name])
        return stock(wrapper, adapter_name, *args, **kwargs)

    _wrap(ModulesToSaveWrapper, "update", update)


def filter_state(saving: StateFilter, loading: StateFilter) -> None:
    """An adapter's tensors pass through these on their way out of a model, and into one."""

    def get_state(stock: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return saving(model, stock(model, *args, **kwargs))

    def set_state(stock: Any, model: nn.Module, peft_model_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(model, loading(model, peft_model_state_dict), *args, **kwargs)

    # Each of these has imported the functions by name.
    for module in map(sys.modules.get, ("peft", "peft.functional", "peft.peft_model", "peft.utils")):
        _wrap(module, "get_peft_model_state_dict", get_state)
        _wrap(module, "set_peft_model_state_dict", set_state)


def _factors(wrapper: Any, adapters: Sequence[str]) -> Iterator[tuple[Tensor, Tensor]]:
    """lora_A's rows go expert by expert, and lora_B's columns rank by rank."""
    for name in (name for name in adapters if name in wrapper.lora_A):
        a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1)) * wrapper.scaling[name]
        b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
        is_b_times_a = wrapper.get_param().dim() == 2 or getattr(wrapper, "_did_swap_in_out_features", False)
        yield (b, a) if is_b_times_a else (a.mT, b.mT)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the stock function first. An older peft may lack the feature altogether."""
    if (stock := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))
