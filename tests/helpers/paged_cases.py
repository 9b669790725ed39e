"""One mixer in one pass over a paged cache: the CUDA kernels beside torch's operators in float64."""

import copy
import itertools
from array import array

import torch
from families import build

from thinbit.arithmetic import cdiv
from thinbit.llm.cuda_paged import CudaRunner
from thinbit.llm.pages import PAGE, Capacity, Piece
from thinbit.llm.torch_paged import TorchRunner
from thinbit.models.decoder import DeltaNet
from thinbit.models.reading import read_decoder

PASSES = {
    "one": ([(3000, 1)], []),
    "few": ([(0, 1), (31, 1), (32, 1), (700, 1), (1500, 1)], []),
    "many": ([(2900, 1), *[(7 * i, 1) for i in range(70)]], []),
    "drafts": ([(1054, 9)], []),
    "many drafts": ([(0, 3), (20, 16), (900, 5), (64, 1), *[(33 * i, 4) for i in range(15)]], []),
    "mixed": ([(500, 1), (5, 3)], [(0, 70), (333, 129), (64, 2)]),
    "prompts": ([], [(0, 64)]),
}
"""The start and count of each piece that is decoded, and of each prompt's."""


def pieces_of(name):
    decoded, prompts = PASSES[name]
    pages, slots = iter((torch.randperm(1000) + 1).tolist()), iter((torch.randperm(100) + 1).tolist())
    pieces = []
    for (start, count), logits in [*((each, each[1]) for each in decoded), *((each, 0) for each in prompts)]:
        table = array("i", itertools.islice(pages, cdiv(start + count, PAGE)))
        pieces.append(Piece([0] * count, start, table, [*itertools.islice(slots, logits or 1)], logits))
    return pieces


def runner_of(kind, model, index, projected, results, *, fp8):
    def one_mixer(decoder, ops, tokens):
        mixer, x = decoder.blocks[index].mixer, projected[: len(tokens)].to(model.dtype, copy=True)
        y = ops.delta_rule(index, mixer, x) if isinstance(mixer, DeltaNet) else ops.attend(index, mixer, mixer.split(x))
        results[: len(y)] = y

    runner = kind(read_decoder(model), Capacity(1000, 100, 3100), fp8_cache=fp8, forward=one_mixer)
    runner.store_hidden = runner.compute_logits = lambda *_: None
    return runner


def fill(layer, pieces):
    """Random values where the pieces' earlier tokens are, and NaN elsewhere."""
    if hasattr(layer, "state"):
        for tensor in layer:
            tensor.normal_()[[slot for piece in pieces for slot in piece.slots[piece.start > 0 :]]] = torch.nan
        return
    layer.items.view(torch.uint8).fill_(255)
    places = [(piece.pages[at // PAGE], at) for piece in pieces for at in range(piece.start)]
    pages, positions = torch.tensor(places, dtype=torch.long, device=layer.items.device).view(-1, 2).T
    kv = torch.randn(len(places), 2, layer.items.shape[2], layer.items.shape[4], device=pages.device)
    layer.write(pages, positions, kv if layer.scales is not None else kv.to(layer.items.dtype))


@torch.no_grad()
def errors(family, index, device, dtype=torch.bfloat16, *, fp8=False, passes=PASSES, **overrides):
    """For each pass: the worst row's relative error, and that of what the cache holds afterwards."""
    model = build(family, **overrides).to(device, dtype)
    mixer = read_decoder(model).blocks[index].mixer
    is_delta = isinstance(mixer, DeltaNet)
    width = sum(layer.out_features for layer in (mixer.projections if is_delta else mixer.qkv))
    projected = torch.randn(512, width, device=device).to(dtype)
    got, wanted = torch.zeros(2, 512, mixer.out.in_features, device=device, dtype=torch.float64)
    runner = runner_of(CudaRunner, model, index, projected, got, fp8=fp8)
    exact = copy.deepcopy(model).to(torch.float32 if is_delta or fp8 else torch.float64)
    reference = runner_of(TorchRunner, exact, index, projected, wanted, fp8=fp8)
    layers = [(each.cache.delta if is_delta else each.cache.attention)[index] for each in (runner, reference)]
    found = {}
    for name in passes:
        for _ in range(2):  # the second replays a graph
            pieces = pieces_of(name)
            fill(layers[0], pieces)
            for own, other in zip(*layers, strict=True):
                if own is not None:
                    other.copy_(own)
            got.fill_(torch.nan)
            runner.run(pieces), reference.run(pieces)
        rows = sum(len(piece.tokens) for piece in pieces)
        caches = [_held(layer, pieces) for layer in layers]
        found[name] = (_worst(got[:rows], wanted[:rows]), _worst(*caches))
    return found


def _held(layer, pieces):
    if hasattr(layer, "state"):
        return layer.state[[slot for piece in pieces for slot in piece.slots]].flatten(1)
    items = layer.read(PAGE, torch.float64)
    new = [(piece, at) for piece in pieces for at in range(piece.start, piece.start + len(piece.tokens))]
    return torch.stack([items[:, piece.pages[at // PAGE], :, at % PAGE] for piece, at in new]).flatten(1)


def _worst(got, wanted):
    return float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).nan_to_num(torch.inf).max())
