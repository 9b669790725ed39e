"""CPU tensors in a model on a GPU. The meta device plays the GPU, or where values matter, float64 plays the CPU."""

import copy
import gc
import weakref

import pytest
import torch
from compiling import Rotating, operator_calls, relative, with_traced_graphs, without_code_generation
from torch._subclasses import FakeTensorMode

import thinbit
from thinbit.compilation import recording, uploads
from thinbit.compilation.attach import graph_count
from thinbit.compilation.rotary_patterns import example


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def float64_is_on_host(monkeypatch):
    monkeypatch.setattr(uploads, "_is_on_host", lambda node: getattr(example(node), "dtype", None) == torch.float64)
    monkeypatch.setattr(recording, "is_on_host", lambda leaf: getattr(leaf, "dtype", None) == torch.float64)


@pytest.fixture
def graphs(monkeypatch, float64_is_on_host):
    without_code_generation(monkeypatch)
    return with_traced_graphs(monkeypatch)


def upload(tensor):
    return torch.ops.thinbit.upload(torch.empty(1), tensor)


def test_only_copies_to_another_device_are_rewritten():
    def block(x, table, other):
        on_host = table.cumsum(0).to(torch.float16)
        moved = table[None].to(x.device), on_host.to(x), table.T.type_as(x), other.to(x.device, non_blocking=True)
        return *moved, torch.arange(3).to(x.device), table.chunk(2)[0].to(x.device), on_host

    def backend(graph, _):
        uploads.reuse_uploads(graph.graph)
        graph.recompile()
        return graph.forward

    inputs = torch.empty(3, device="meta", dtype=torch.bfloat16), *torch.randn(2, 3, 4)
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    results = compiled(*inputs)
    assert operator_calls(lambda: compiled(*inputs)) == ["upload"] * 4
    for ours, theirs in zip(results, block(*inputs), strict=True):
        assert (ours.device, ours.dtype, ours.stride()) == (theirs.device, theirs.dtype, theirs.stride())
    assert torch.equal(results[-1], block(*inputs)[-1])
    with FakeTensorMode():
        assert torch.ops.thinbit.upload(torch.empty(1, device="cuda"), torch.empty(3)).is_cuda


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64])
def test_an_upload_is_reused_for_equal_values_and_never_stale(shape, dtype):
    with torch.inference_mode(), uploads.reusing():
        table = torch.ones(*shape, 2, dtype=dtype)[..., 0]
        upload(table).zero_()
        assert torch.equal(upload(table.clone()), table) and len(uploads.uploaded()) == 1
        table.zero_()
        assert torch.equal(upload(table), table)
        kept = weakref.ref(uploads.uploaded()[0])
    gc.collect()
    assert kept() is None


def test_uploads_beyond_the_limit_are_not_kept(monkeypatch):
    monkeypatch.setattr(uploads, "MOST_BYTES", 100)
    with uploads.reusing():
        assert all(torch.equal(upload(table), table) for table in torch.randn(4, 10))
        assert len(uploads.uploaded()) == 2


def check(model, *tables, calls=3):
    plain = copy.deepcopy(model)
    for x in torch.randn(calls, 2, 5, 64):
        assert relative(model(x, *tables), plain(x, *tables)) < 1e-5


def optimized():
    model = Rotating().eval()
    thinbit.optimize(model)
    return model


def test_blocks_share_one_upload_in_inductors_code(float64_is_on_host, monkeypatch):
    made, snapshot = [], uploads.Snapshot
    monkeypatch.setattr(uploads, "Snapshot", lambda tensor: made.append(tensor) or snapshot(tensor))
    check(optimized(), calls=2)
    assert len(made) == 2


def test_a_graph_follows_a_cpu_attribute_that_is_written_in_place(graphs):
    model = optimized()
    check(model)
    assert [graph.replays for graph in graphs] == [1]
    model.tables[0].numpy()[-1] += 1
    check(model)
    assert graph_count(model) == 1 and graphs[1].replays == 2


def test_a_graph_takes_a_cpu_argument_until_its_values_keep_changing(graphs):
    model, table = optimized(), torch.randn(64, dtype=torch.float64)
    check(model, table, calls=2)
    check(model, table.clone(), calls=2)
    assert [graph.replays for graph in graphs] == [2]
    for _ in range(5):
        table.data.neg_()
        check(model, table, calls=1)
    assert len(graphs) == 3 and graph_count(model) == 0
    assert "CPU tensors keep changing" in " ".join(thinbit.Plan.of(model).notes)


def test_random_numbers_from_the_cpu_are_no_constant(graphs):
    class Flipping(Rotating):
        def forward(self, x):
            return super().forward(x, torch.randint(2, (1,)).double())

    model = Flipping().eval()
    thinbit.optimize(model)
    for x in torch.randn(3, 2, 5, 64):
        model(x)
    assert not graphs and "random numbers" in " ".join(thinbit.Plan.of(model).notes)


def test_a_call_that_writes_to_its_cpu_argument_has_no_graph(graphs):
    class Doubling(Rotating):
        def forward(self, x, table):
            return super().forward(x, table.mul_(2))

    model, table = Doubling().eval(), torch.ones(64, dtype=torch.float64)
    thinbit.optimize(model)
    for x in torch.randn(4, 2, 5, 64):
        model(x, table)
    assert not graphs and table[0] == 16
