"""A quantized linear layer under torch's ColwiseParallel or RowwiseParallel. Each rank keeps its own codes."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError
from thinbit.formats.cutting import column_step, cut_columns, cut_rows
from thinbit.formats.encoded import Encoded
from thinbit.formats.stacked import moved
from thinbit.nn import ops
from thinbit.nn.patch import extend


def _refuse(*_: object) -> NoReturn:
    raise ThinbitError(
        "a sharded quantized layer cannot be saved, loaded, moved or merged into. Do that before parallelize_module."
    )


class Sharded(nn.Module):
    """Mixed into a QuantLinear, whose header then describes this rank's piece.

    Its parameters are DTensors, so that torch leaves them where they are.
    """

    _mesh: Any
    _by_row: bool
    """torch's name for splitting the input features."""

    def forward(self: Any, input: Tensor) -> Tensor:
        if not isinstance(input, DTensor):
            raise ThinbitError("a sharded layer takes a DTensor. Call the module itself, so that its hooks run.")
        mesh, key, bias = self._mesh, self.key, self.bias
        last = input.dim() - 1
        shape = torch.Size((*input.shape[:-1], self.out_features))
        whole: dict[str, Any] = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
        if self._by_row:
            x = input.redistribute(mesh, [Shard(last)]).to_local()
            y = DTensor.from_local(ops.linear(x, self.stored_parts(), None, key), mesh, [Partial()], **whole)
            return y if bias is None else y + bias
        x = input.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        local = ops.linear(x, self.stored_parts(), bias.to_local() if isinstance(bias, DTensor) else bias, key)
        return DTensor.from_local(local, mesh, [Shard(last)], **whole)

    def register_parameter(self: Any, name: str, param: nn.Parameter | None) -> None:
        if name not in self.part_names:  # torch still walks over the parts that the layer had
            nn.Module.register_parameter(self, name, param)

    def stored_parts(self) -> list[Tensor]:
        return [part.to_local() if isinstance(part, DTensor) else part for part in super().stored_parts()]  # type: ignore[misc]

    def move(self: Any, convert: Any, proceed: Any) -> None:
        target = convert(self.like)
        if (target.dtype, target.device) != (self.like.dtype, self.like.device):
            _refuse()

    write_state = read_state = _write = _refuse

    @property
    def weight(self: Any) -> Tensor:
        """On the meta device: no rank has all of its values."""
        return torch.empty((self.out_features, self.in_features), dtype=self.like.dtype, device="meta")


def shard(layer: Any, like: Any) -> None:
    """`like` is the DTensor that torch made of the layer's weight or codes. Every rank takes the first one's values."""
    mesh, placement = like.device_mesh, like.placements[0]
    is_linear = isinstance(layer, nn.Linear)
    if not is_linear or mesh.ndim != 1 or not placement.is_shard():
        raise ThinbitError(
            f"a quantized {type(layer).__name__} cannot be placed as {like.placements}. Give linear layers "
            "ColwiseParallel or RowwiseParallel on a 1-D mesh, and skip=[...] the others when quantizing."
        )
    header = layer.header
    by_row = placement.dim == 1
    weight = moved(layer.encoded(), like.device)
    size = header.shape[by_row]
    step = cdiv(size, mesh.size())
    rank = mesh.get_local_rank()
    if step * (mesh.size() - 1) >= size or (by_row and step % column_step(weight)):
        raise ThinbitError(
            f"a layer of {header.scheme} cannot be split every {step} of its {size} features: each rank needs some, "
            "in whole groups. Use a smaller group, or another number of ranks."
        )
    parts = {name: _from_first_rank(part, mesh) for name, part in weight.parts.items()}
    cut = cut_columns if by_row else cut_rows
    own = cut(Encoded(weight.spec, weight.shape, parts), rank * step, min(size, (rank + 1) * step))
    own = Encoded(own.spec, own.shape, {name: part.clone() for name, part in own.parts.items()})
    stored = layer.laid_out(own)
    pieces = {
        name: nn.Parameter(DTensor.from_local(part.data, mesh, [Shard(0)]), requires_grad=False)
        for name, part in stored.parameters.items()
    }
    layer.hold(replace(stored, parameters=pieces), layer.problem.dtype, owner=True)
    extend(layer, Sharded, "Sharded")
    vars(layer).update(_mesh=mesh, _by_row=by_row)


def _from_first_rank(part: Tensor, mesh: Any) -> Tensor:
    """As bytes, since collectives lack int16. It is a copy, since a tied layer may hold the part too."""
    sent = distribute_tensor(part.flatten().view(torch.uint8).clone(), mesh, [Replicate()])
    return sent.to_local().view(part.dtype).view(part.shape)
