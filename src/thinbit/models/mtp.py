"""Qwen3.5's multi-token prediction (MTP) head, which its checkpoints hold as `mtp.*` and transformers ignores.

Position p takes token p + 1 and the model's normed hidden state of token p, and predicts token p + 2:

    fc(norm(embedding), norm(hidden state)) -> one block with full attention -> norm -> the model's head

A further draft takes the head's own normed result as its hidden state.
"""

import copy
import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, listing
from thinbit.models.decoder import Decoder, RMSNorm
from thinbit.models.families import package_of
from thinbit.models.parts import read_norm
from thinbit.models.qwen3_5 import read_qwen3_5_block
from thinbit.nn.patch import stock_class

FAMILIES = ("qwen3_5", "qwen3_5_moe")
EXPERT = re.compile(r"(.+\.experts)\.0\.gate_proj\.weight")


class Predictor(NamedTuple):
    """The head as data. `decoder` starts from the sum of the two projections, which are the halves of `fc`."""

    decoder: Decoder
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    from_embedding: nn.Linear
    from_hidden: nn.Linear


class MTPHead(nn.Module):
    """It is on the meta device until `load`. Of a head with several blocks, it has the first."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        body = getattr(model.model, "language_model", model.model)
        if package_of(type(body), "Model") not in FAMILIES:
            raise ThinbitError(
                f"draft: 'mtp' takes the head of Qwen3.5, 3.6 or 3.8, and this is a {type(model).__name__}. "
                "Use 'ngram', or a smaller model."
            )
        config = copy.deepcopy(body.config)
        config.layer_types = ["full_attention"] * len(config.layer_types)
        size = config.hidden_size
        with torch.device("meta"):
            self.layers = nn.ModuleList([stock_class(body.layers[0])(config, 0)])
            norms = [stock_class(body.norm)(size, eps=config.rms_norm_eps) for _ in range(3)]
            self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norms
            self.from_embedding, self.from_hidden = (nn.Linear(size, size, bias=False) for _ in range(2))

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` have a checkpoint's names."""
        state = {key.partition("mtp.")[2]: tensor for key, tensor in tensors.items()}
        _stack_experts(state)
        size = self.from_hidden.in_features
        shapes = {key: each.shape for key, each in self.state_dict().items() if not key.startswith("from_")}
        faults: dict[str, list[str]] = {}
        for key, shape in (shapes | {"fc.weight": (size, 2 * size)}).items():
            if key not in state:
                faults.setdefault("missing, or packed", []).append(f"mtp.{key}")
            elif state[key].itemsize < 2 or not state[key].is_floating_point():
                faults.setdefault("quantized", []).append(f"mtp.{key}")
            elif state[key].shape != shape:
                faults.setdefault("of another shape", []).append(f"mtp.{key}")
        if faults:
            raise ThinbitError(f"draft: the MTP head cannot be read: {listing(faults)}. Use the float checkpoint's.")
        halves = (half.contiguous() for half in state["fc.weight"].chunk(2, 1))
        own = dict(zip(("from_embedding.weight", "from_hidden.weight"), halves, strict=True))
        self.load_state_dict(own | {key: state[key] for key in shapes}, assign=True)
        self.eval().requires_grad_(False)

    def predictor(self, target: Decoder) -> Predictor:
        """It moves to the model's device and dtype, and shares its embedding, RoPE and head."""
        if (self.norm.weight.device, self.norm.weight.dtype) != (target.like.device, target.like.dtype):
            with torch.inference_mode(False):
                self.to(target.like)
        norm, *norms = (
            read_norm(each, 1.0) for each in (self.norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden)
        )
        decoder = dataclasses.replace(target, blocks=(read_qwen3_5_block(self.layers[0]),), norm=norm)
        return Predictor(decoder, norms[0], norms[1], self.from_embedding, self.from_hidden)


def _stack_experts(state: dict[str, Tensor]) -> None:
    """Some checkpoints hold three tensors for each expert."""
    for owner in [found[1] for key in state if (found := EXPERT.fullmatch(key))]:
        experts: list[list[Tensor]] = []
        for index in itertools.count():
            names = [f"{owner}.{index}.{part}_proj.weight" for part in ("gate", "up", "down")]
            if not all(name in state for name in names):
                break
            experts.append([state.pop(name) for name in names])
        if len({tuple((each.shape, each.dtype) for each in expert) for expert in experts}) == 1:
            gate, up, down = (torch.stack(each) for each in zip(*experts, strict=True))
            state[f"{owner}.gate_up_proj"], state[f"{owner}.down_proj"] = torch.cat((gate, up), 1), down
