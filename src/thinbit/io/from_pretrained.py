"""thinbit's part in transformers' `from_pretrained`: quantizing float weights as they arrive, or opening its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.transformers import Filled, intercept_tie_weights
from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight
from thinbit.io import folder as folders
from thinbit.io.checkpoint import model_folder
from thinbit.io.hub import huggingface
from thinbit.io.hub.source import key_of
from thinbit.io.shards import Shards
from thinbit.nn.convert import Transaction
from thinbit.nn.layers import Stored
from thinbit.nn.quantize import choose, match
from thinbit.nn.sites import Site, check_values, find_sites
from thinbit.quantization.api import quantize


def begin(quantizer: Any, model: Any, options: Mapping[str, Any]) -> "Loading":
    with torch.device("cpu"):  # transformers is still building on the meta device
        if not quantizer.pre_quantized:
            return Quantizing(model, quantizer.quantization_config)
        files = [Path(file) for file in options.get("checkpoint_files") or ()]
        if not files or any(file.suffix != ".safetensors" for file in files):
            raise ThinbitError("from_pretrained: a thinbit model opens from safetensors files. Give their folder.")
        return Opening(model, files, quantizer)


class Loading:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.waiting: dict[str, Any] = {}
        intercept_tie_weights(model, self.finish)

    def element_size(self, name: str, parameter: Tensor) -> float:
        return parameter.element_size()

    def finish(self, missing: set[str], options: dict[str, Any]) -> None:
        raise NotImplementedError

    def end(self) -> None:
        if "tie_weights" in vars(self.model):
            raise ThinbitError("from_pretrained: this version of transformers loads in another way. Use thinbit.load.")


class Quantizing(Loading):
    """It is also the operation that transformers runs on each weight that is `waiting`."""

    def __init__(self, model: Any, config: Any) -> None:
        self.config = config
        self.failure: ThinbitError | None = None
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.choices = choose(match(config.scheme, find_sites(model, config.skip)), values=False)[0]
        self.arrived: dict[Site, Encoded] = {}
        super().__init__(model)
        # Whether weights are tied shows only once all are in.
        self.waiting = {key_of(w): (site, w) for site in self.choices for w in site.weights if key_of(w) not in tied}

    def element_size(self, name: str, parameter: Tensor) -> float:
        if name not in self.waiting:
            return parameter.element_size()
        site, weight = self.waiting[name]
        spec = self.choices[site][0].weights
        return float(encode_weight(torch.ones(1, weight.shape[-1], device="cpu"), spec).nbytes / weight.shape[-1])

    def convert(self, tensors: Mapping[str, Any], missing_keys: set[str] | None = None, **_: Any) -> dict[str, Any]:
        """Returns the tensors that are not ours."""
        for name in tensors.keys() & self.waiting.keys():
            try:
                self._take(name, tensors[name][0] if isinstance(tensors[name], list) else tensors[name])
            except ThinbitError as error:  # transformers would bury it in a report
                self.failure = self.failure or error
            if missing_keys is not None:
                missing_keys.discard(name)
        return {name: tensor for name, tensor in tensors.items() if name not in self.waiting}

    def finish(self, missing: set[str], options: dict[str, Any]) -> None:
        if self.failure is not None:
            raise self.failure
        for name in sorted(missing & self.waiting.keys()):
            raise ThinbitError(f"{name}: the checkpoint lacks this tensor. If the layer is new, put it in skip=[...].")
        self.model.tie_weights(missing_keys=missing, **options)
        quantize(self.model, self.config.scheme, skip=self.config.skip)

    def _take(self, name: str, tensor: Tensor) -> None:
        site, weight = self.waiting[name]
        scheme, route = self.choices[site]
        matrix = weight.as_matrix(tensor) if tensor.dim() > 1 else tensor
        if matrix.shape != weight.shape:
            raise ThinbitError(f"{name}: has shape {tuple(tensor.shape)}, which is not the config's. Check both.")
        check_values(site.label, matrix)
        self.arrived[weight] = encode_weight(matrix, scheme.weights, search=True)
        if all(each in self.arrived for each in site.weights):
            stored = [Stored.of(self.arrived.pop(each), scheme, tensor.dtype, route) for each in site.weights]
            with Transaction(spill=False) as transaction:
                transaction.install(site, stored, tensor.dtype)


class Opening(Loading):
    """Fills the model at once, with every tensor checked. transformers then sees a model that needs none."""

    def __init__(self, model: Any, files: list[Path], quantizer: Any) -> None:
        folder = files[0].parent
        for target, source in model.all_tied_weights_keys.items():
            path, _, name = target.rpartition(".")
            setattr(model.get_submodule(path), name, model.get_parameter_or_buffer(source))
        tensors = dict(Shards(files))
        # Now, since transformers computes a buffer by the class that its module is about to lose.
        huggingface.compute_buffers(model, model_folder.stored_buffers(tensors, model), torch.device("cpu"))
        model_folder.fill(folder, folders.read_manifest(folder) or {}, model, tensors)
        self.quantizer, self.filled = quantizer, Filled(model)
        super().__init__(model)

    def finish(self, missing: set[str], options: dict[str, Any]) -> None:
        self.filled.restore_tensors()
        devices = set((self.quantizer.device_map or {}).values())
        if len(devices) == 1:
            torch.nn.Module.to(self.model, devices.pop())

    def end(self) -> None:
        super().end()
        self.filled.restore_checks()
