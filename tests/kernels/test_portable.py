"""What can be checked of the portable GEMM, and of running as another card, without a GPU."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from families import build
from hopper_cases import KERNEL_OF, assert_compiles, problem_of, some
from hypothesis import given
from hypothesis import strategies as st

import thinbit
from thinbit import ThinbitError
from thinbit.autotune import options
from thinbit.kernels import probes, training_backend
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Extent, Fusion, Operand, Weight
from thinbit.kernels.gemm.portable import entries, launch, tilings
from thinbit.kernels.gemm.portable.config import Config, Tiling
from thinbit.kernels.gemm.sm90.epilogues import GEGLU, NORM, RESIDUAL, SWIGLU
from thinbit.kernels.jit import targets
from thinbit.llm import cuda_support
from thinbit.llm.fused_layers import ReadingOrder
from thinbit.measure import cards
from thinbit.measure.cache import Shape
from thinbit.models.decoder import UnsupportedError
from thinbit.models.reading import read_decoder

pytest.importorskip("cuda.bindings")

CUDA = torch.device("cuda", 0)
CARDS = {(8, 0): 108, (8, 6): 82, (8, 9): 128, (10, 0): 148, (12, 0): 170}
"""With the SMs of an A100, an RTX 3090, an RTX 4090, a B200 and an RTX 5090."""
TRY_SCALED_MM = probes._try_scaled_mm.__wrapped__
DENSE = [scheme for scheme in KERNEL_OF if "2of4" not in scheme]


@pytest.fixture
def use_card(monkeypatch):
    def use(capability):
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
        monkeypatch.setattr(cards, "processors", lambda _: CARDS.get(capability, 132))

    monkeypatch.delenv(cards.VARIABLE, raising=False)
    for module in ("gemm.portable.entries", "gemm.sm90.entries", "probes"):
        monkeypatch.setattr(f"thinbit.kernels.{module}.missing_tool", lambda: None)
    monkeypatch.setattr(probes, "_try_triton", lambda _: None)
    monkeypatch.setattr(probes, "_try_scaled_mm", lambda *_, **__: None)
    return use


def sources_of(name, card):
    """Every tiling. The dtypes, epilogues, split-K and experts take turns."""
    scheme = problem_of(name).scheme
    uses = [{}, {"epilogue": SWIGLU, "weights": 2}, {"splits": 2, "aligned_y": False}, {"epilogue": RESIDUAL}]
    uses += [{"epilogue": NORM, "weights": 3, "splits": 2}, {"epilogue": GEGLU, "splits": 2}]
    uses += [{"experts": 8}] * (not scheme.dynamic and not scheme.is_float)
    for turn, tiling in enumerate(itertools.chain(*tilings.TILINGS.values()), len(name) + sum(card)):
        use = uses[turn % len(uses)] if tiling.block_m <= tilings.MOST_FUSED_ROWS else {}
        dtype = (torch.bfloat16, torch.float16)[turn // len(uses) % 2]
        config = Config(scheme, dtype, card, tiling, **use)
        if config in tilings.candidates(config, tiling.block_m):
            yield config.source()


@pytest.mark.parametrize("card", CARDS, ids=cards.name_of)
def test_it_compiles_for_every_card_without_spills(card):
    names = [name for name, kernel in KERNEL_OF.items() if kernel in ("hopper_weight_only", "hopper_8bit")]
    names = [name for name in ("float", *names) if card >= (8, 9) or "+fp8" not in name]
    for turn, name in some(enumerate(names), 6, sum(card)):
        for source in some(sources_of(name, card), 100, 11 * turn + card[0]):
            assert source.shared_bytes <= (cards.SHARED_KB[card] - 1) << 10
            assert_compiles(source, cards.name_of(card))


@given(
    name=st.sampled_from(["float", "int4:g32:f32", "int8:g32", "mxfp6", "fp8:2of4+fp8", "fp8:block+fp8:block"]),
    shape=st.tuples(st.integers(1, 300_000), st.integers(1, 2000) | st.integers(1, 65536)),
    rows=st.integers(1, 70) | st.integers(1, 10_000),
    card=st.sampled_from(list(CARDS)),
    epilogue=st.sampled_from([None, SWIGLU, RESIDUAL]),
)
def test_any_shape_gets_a_tiling_that_fits_the_card(name, shape, rows, card, epilogue):
    rows, room = min(rows, tilings.MOST_FUSED_ROWS) if epilogue else rows, cards.SHARED_KB[card] << 10
    base = Config(problem_of(name).scheme, torch.float16, card, Tiling(8, 1, 1), epilogue)
    config = tilings.choose(base, rows, shape, CARDS[card])
    assert config.tiling.resident * (config.source().shared_bytes + 1024) <= room
    assert 1 <= config.splits < 256 and (not epilogue or config.tiling.block_m >= rows)
    assert epilogue is not SWIGLU or config.tiling.block_n % 32 == 0


@pytest.mark.parametrize("card", CARDS, ids=cards.name_of)
def test_every_dense_scheme_has_a_kernel_with_epilogues_and_one_for_experts(use_card, card):
    use_card(card)
    for name, experts in itertools.product(DENSE, (0, 8)):
        if experts and ("+nvfp4" in name or (name.endswith(":tensor") and "+" in name)):
            continue
        problem = replace(problem_of(name, (512, 256)), experts=experts)
        route = registry.choose_route(problem)
        kernel, note = registry.KERNELS[route[0][1]], registry.why_slow(problem, route)
        assert kernel.name.startswith("portable") and kernel.grouped == bool(experts), name
        assert experts or kernel.bind_fused(problem, Fusion(SWIGLU, 4))
        lacks_fp8 = card < (8, 9) and ("+fp8" in name or "+mxfp8" in name)
        assert "runs as weight-only" in note if lacks_fp8 else note is None, name


@pytest.mark.parametrize(
    "name", ["int4", "int8+int8", "fp8:block+fp8:block", "fp8:tensor+fp8:tensor", "int8:2of4+int8"]
)
def test_a_prepared_call_launches_what_a_plain_one_does(use_card, monkeypatch, name):
    launched = []

    class Function:
        resident_clusters = 132

        def __init__(self, source, _):
            self.source = source

        def __call__(self, blocks, **arguments):
            self.source.arguments.pack(arguments)
            if gemm := arguments.get("gemm"):
                sizes = {key: getattr(value, "nbytes", value) for key, value in gemm.items() if key != "weights"}
                launched.append((blocks, sizes))

        def bound(self, blocks, **arguments):
            return lambda: self(blocks, **arguments)

    use_card((8, 9))
    for module in ("gemm.portable.launch", "quantize.run"):
        monkeypatch.setattr(f"thinbit.kernels.{module}.load", Function)
    problem = replace(problem_of(name, (1024, 8192)), device=torch.device("meta"))
    run = registry.able(problem_of(name))[0].bind(problem)
    for rows in (1, 64):
        x, parts = torch.zeros(rows, 8192, dtype=torch.bfloat16), [torch.zeros(64)] * 3
        assert run(x, parts, None).shape == run.prepared(x.shape)(x, parts, None).shape == (rows, 1024)
        assert launched[-1] == launched[-2]
    assert len(launched) == 4 and launched[-1][1]["workspace"]


def test_each_gemm_of_a_step_knows_the_next_ones_weights_unless_experts_come_between():
    def addresses(*layers):
        return [layer.weight.data_ptr() for layer in layers]

    def after(order, *layers):
        return [each.address for each in order.after(layers)]

    model = build("qwen3", tie_word_embeddings=False)
    order, (first, second, *_), last = ReadingOrder(read_decoder(model)), model.model.layers, model.model.layers[-1]
    attention, mlp, later = first.self_attn, first.mlp, second.self_attn
    assert after(order, attention.q_proj, attention.k_proj, attention.v_proj) == addresses(attention.o_proj)
    assert after(order, attention.o_proj) == addresses(mlp.gate_proj, mlp.up_proj)
    assert after(order, mlp.down_proj) == addresses(later.q_proj, later.k_proj, later.v_proj)
    assert after(order, last.mlp.down_proj) == addresses(model.lm_head) and not after(order, model.lm_head)

    thinbit.quantize(model := build("qwen3_moe"), "int8")
    decoder = read_decoder(model)
    order, block = ReadingOrder(decoder), decoder.blocks[0]
    assert after(order, block.mixer.out) and not after(order, block.ffn.router)


@pytest.mark.parametrize(
    ("following", "ends", "lines"),
    [
        ([(64, 136_192), (16, 136_192), (16, 136_192)], [64, 80, 96], 81),
        ([(64, 136_192), (1024, 4096)], [64, 64, 64], 122),
        ([(3, 300)], [3, 3, 3], 2),
        ([(128_256, 8192)], [128_256] * 3, 0),
    ],
)
def test_a_gemm_prefetches_a_microsecond_of_the_next_weights_and_nothing_past_them(
    use_card, monkeypatch, following, ends, lines
):
    use_card((8, 9))
    monkeypatch.setattr(cards, "bytes_per_second", lambda _: 1e12)
    problem, x = problem_of("int4"), torch.zeros(1, 4096, dtype=torch.bfloat16)
    gemm = launch.Gemm(problem, Config(problem.scheme, problem.dtype, (8, 9), Tiling(1, 1, 1, slices=4), RESIDUAL))
    operand = Operand(x, next_weights=[Extent(1 << 40, *sizes) for sizes in following])
    arguments = gemm.arguments(operand, [Weight(4096, [x, x], None)], x, 1)
    gemm.source.struct("Problem").pack(arguments)
    assert (arguments["next"]["ends"], arguments["next"]["lines"]) == (ends, lines)
    assert arguments["next"]["first_block"] == 4096 // 16 - CARDS[8, 9]


def test_an_h100_is_offered_none_of_them_unless_it_runs_as_another_card(use_card, monkeypatch):
    use_card((9, 0))
    problem, stored = problem_of("int4"), ((None, "hopper_weight_only"),)
    assert not any("portable" in kernel.name for kernel in registry.meant_for(problem))
    assert targets.architecture_of(CUDA) == "sm_90a" and cards.block_shared_bytes(CUDA) == 232448
    monkeypatch.setenv(cards.VARIABLE, "sm_86")
    assert [name for _, name in registry.choose_route(problem, stored)] == ["portable_weight_only", "portable_widen"]
    assert targets.architecture_of(CUDA) == "sm_90 as sm_86" and cards.block_shared_bytes(CUDA) == 101376


def test_a_plan_that_names_a_deleted_kernel_gets_the_default(use_card):
    use_card((8, 0))
    stored = ((1, "triton_gemv"), (64, "triton_few_rows"), (None, "triton_widen"))
    assert registry.choose_route(problem_of("int8"), stored)[0][1] == "portable_weight_only"
    assert registry.choose_route(problem_of("int8", dtype=torch.float32), stored) == (*stored[:2], (None, "decoded"))


@pytest.mark.parametrize("card", [(8, 9), (9, 0)], ids=cards.name_of)
@pytest.mark.parametrize(
    ("stored", "called", "timed"),
    [(torch.bfloat16, "bfloat16", False), (torch.float32, "float32", True), (torch.float32, "bfloat16", True)],
)
def test_the_weight_only_triton_kernels_are_timed_only_for_float32_layers(use_card, card, stored, called, timed):
    def time_layers(_, shape, scheme, kernel):
        return None if kernel.refusal(options.problem_of(shape, scheme, CUDA)) else 1.0

    use_card(card)
    layers, stopwatch = (
        [mock.Mock(weight=torch.empty(0, dtype=stored))],
        mock.Mock(device=CUDA, time_layers=time_layers),
    )
    times = options._time_kernels(layers, Shape(256, 256, 1, called, False), problem_of("int8").scheme, stopwatch)
    assert ("triton_gemv" in times) == ("triton_few_rows" in times) == timed


@pytest.mark.parametrize(("own", "wanted"), [((9, 0), "4090"), ((9, 0), "sm_75"), ((8, 9), "sm_80"), ((8, 0), "sm_89")])
def test_a_card_cannot_run_as_one_that_has_more(use_card, monkeypatch, own, wanted):
    use_card(own)
    monkeypatch.setenv(cards.VARIABLE, wanted)
    with pytest.raises(ThinbitError, match="choose from sm_8"):
        cards.capability(CUDA)


def test_a_card_that_nvrtc_does_not_know_gets_the_next_kernel_and_a_note(use_card, monkeypatch):
    monkeypatch.setattr(targets, "_known", lambda: [(8, 0), (9, 0), (10, 0), (12, 0)])
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr(entries, "missing_tool", targets.unknown_card)
    problem = problem_of("int4")
    use_card((12, 1))
    assert targets.architecture_of(CUDA) == "sm_120"
    assert "does not know sm_121" in registry.why_slow(problem, registry.choose_route(problem))
    use_card((13, 0))
    assert registry.choose_route(problem) == ((None, "decoded"),)
    assert "NVRTC that knows sm_130" in registry.why_slow(problem, ((None, "decoded"),))


def test_a_vendor_call_that_the_card_refuses_gets_the_next_kernel_and_a_note(use_card, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Rowwise scaling is not currently supported on your device")

    use_card((12, 0))
    problem = problem_of("fp8+fp8")
    assert registry.choose_route(problem)[-1] == (None, "scaled_mm")
    monkeypatch.setattr(probes.aten, "scaled_mm", refuse)
    monkeypatch.setattr(probes, "_try_scaled_mm", lambda _, **form: TRY_SCALED_MM(torch.device("cpu"), **form))
    route = registry.choose_route(problem, ((None, "scaled_mm"),))
    assert route == ((None, "portable_8bit"),) and "not currently supported" in registry.why_slow(problem, route)


@pytest.mark.parametrize(("own", "target"), [((10, 3), "sm_100"), ((10, 1), "sm_101"), ((8, 8), "sm_86")])
def test_only_a_jetson_gets_a_jetsons_code(use_card, monkeypatch, own, target):
    monkeypatch.setattr(targets, "_known", lambda: [(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 1), (12, 0)])
    use_card(own)
    assert targets.architecture_of(CUDA) == target


def test_a_layer_that_the_vendors_gemm_does_not_take_says_so(use_card):
    use_card((8, 9))
    taken, refused = problem_of("fp8+fp8"), problem_of("fp8+fp8", dtype=torch.float16)
    assert "scaled_mm" not in (registry.why_slow(taken, registry.choose_route(taken)) or "")
    assert registry.choose_route(refused) == ((None, "portable_8bit"),)
    assert "scaled_mm above 256 rows: needs bfloat16" in registry.why_slow(refused, registry.choose_route(refused))


@pytest.mark.parametrize(
    ("card", "name", "last"),
    [
        ((10, 0), "fp8:block+fp8:block", "portable_8bit_widen"),
        ((10, 0), "fp8+fp8", "scaled_mm"),
        ((10, 0), "int8+int8", "portable_8bit"),
        ((8, 9), "fp8:block+fp8:block", "portable_8bit"),
    ],
)
def test_many_rows_of_fp8_are_dequantized_by_default_only_where_nothing_else_is_fast(use_card, card, name, last):
    use_card(card)
    route, asked = registry.choose_route(problem_of(name)), ((64, "portable_8bit"), (None, "portable_8bit_widen"))
    assert (route[0][1], route[-1][1]) == ("portable_8bit", last)
    assert registry.choose_route(problem_of(name), asked) == asked


@pytest.mark.parametrize("probe", ["_try_triton", "_try_scaled_mm"])
def test_training_is_emulated_on_a_card_that_its_tools_refuse(use_card, monkeypatch, probe):
    why_emulated = training_backend.why_emulated.__wrapped__
    use_card((12, 1))
    assert why_emulated(CUDA) is None
    monkeypatch.setattr(probes, probe, lambda *_, **__: "too new")
    assert why_emulated(CUDA) == "too new"


def test_the_fused_loop_refuses_what_needs_triton_on_a_card_that_triton_does_not_know(use_card, monkeypatch):
    decoder = mock.Mock(like=mock.Mock(device=CUDA, dtype=torch.bfloat16), parts=[])
    monkeypatch.setattr(cuda_support, "missing_tool", lambda: None)
    monkeypatch.setattr("torch.backends.cuda.is_flash_attention_available", lambda: True)
    monkeypatch.setattr(probes, "_try_triton", lambda _: "too new")
    use_card((12, 1))
    cuda_support.check_support(decoder, fp8_cache=False)
    with pytest.raises(UnsupportedError, match="too new"):
        cuda_support.check_support(decoder, fp8_cache=False, paged=True)
