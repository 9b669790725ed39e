"""Two gloo processes beside one, which each of them also runs."""

import copy
import warnings

import torch
import torch.distributed as dist
from families import build
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training_reference import assert_near, with_lora

import thinbit


def train(model, halves, whole=lambda tensor: tensor):
    """The first step's gradients, and the loss of the second."""
    optimizer, results = torch.optim.SGD(model.parameters(), 0.05), {}
    for step in range(2):
        optimizer.zero_grad()
        for ids in halves:
            loss = model(ids, labels=ids, use_cache=False).loss
            (loss / len(halves)).backward()
        if not step:
            results = dict(enumerate(whole(each.grad).clone() for each in model.parameters() if each.requires_grad))
        optimizer.step()
    return results, loss.item()


def gathered_bytes(layer):
    sizes, stock = [], torch.distributed.fsdp._fully_shard._fsdp_collectives.DefaultAllGather()

    class Counting(type(stock)):
        def __call__(self, output_tensor, *args, **kwargs):
            sizes.append(output_tensor.nbytes)
            return super().__call__(output_tensor, *args, **kwargs)

    layer.set_custom_all_gather(Counting())
    return sizes


def check_lora(wrap, rank, mesh):
    """On a base that is stored in FP8, or by default is not."""
    torch.manual_seed(0)
    model, halves = with_lora(build("smollm2", num_hidden_layers=1)), torch.randint(320, (2, 2, 13))
    thinbit.train.convert(model, "fp8:row", min_features=0, quantize_frozen=wrap != "fully_shard" or None)
    expected, expected_loss = train(copy.deepcopy(model), [halves[1 - rank], halves[rank]])
    if wrap == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif wrap == "shard":
        thinbit.train.shard(model, mesh=mesh)
    else:
        for module in (model.get_decoder().layers[0], model):
            fully_shard(module, mesh=mesh)
    found, loss = train(model, [halves[rank]], lambda tensor: tensor if wrap == "ddp" else tensor.full_tensor())
    assert_near(found, expected, 0.25 if wrap == "shard" else 1e-5)  # `shard` rounds the base under other scales
    assert abs(loss / expected_loss - 1) < 0.01
    thinbit.train.AdamW(model.parameters()).step()
    assert train(model, [halves[rank]])[1] < loss


def main(rank, meeting):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "thinbit")
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for recipe, share in (("fp8", 0.26), ("fp8:row", 0.26), ("mxfp6", 1)):
        torch.manual_seed(0)
        model, halves = build("smollm2", num_hidden_layers=1).train(), torch.randint(320, (2, 2, 13))
        thinbit.train.convert(model, recipe, min_features=0)
        expected, expected_loss = train(copy.deepcopy(model), [halves[1 - rank], halves[rank]])

        found, loss = train(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), [halves[rank]])
        assert_near(found, expected, 1e-6)
        assert abs(loss / expected_loss - 1) < 1e-3

        state, float_bytes = model.state_dict(), sum(p.nbytes for p in model.model.layers[0].parameters())
        thinbit.train.shard(model, mesh=mesh)
        sizes = gathered_bytes(model.model.layers[0])
        assert all(torch.equal(each.full_tensor(), state[name]) for name, each in model.state_dict().items())
        found, loss = train(model, [halves[rank]], lambda tensor: tensor.full_tensor())
        assert_near(found, expected, 0.03)
        assert abs(loss / expected_loss - 1) < 0.01
        assert len(sizes) == 4 and all(share - 0.01 <= size / float_bytes <= share for size in sizes), sizes

    for wrap in ("ddp", "shard", "fully_shard"):
        check_lora(wrap, rank, mesh)

    uneven = torch.nn.Linear(32, 33)
    thinbit.train.convert(uneven, "fp8", min_features=0)
    expected = uneven(x := torch.ones(3, 32))
    with warnings.catch_warnings(record=True, action="always") as caught:
        thinbit.train.shard(uneven, mesh=mesh)
    assert "not split evenly" in str(caught[0].message) and torch.equal(uneven(x), expected)
    dist.destroy_process_group()
    print("same")
