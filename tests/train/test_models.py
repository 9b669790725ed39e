import copy
import warnings

import pytest
import torch
import transformers as hf
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from families import TRAINED, build
from pipelines import draw, other, pixart
from support import mlp, relative
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from training_reference import RECIPES, assert_near, emulate, gradients

import thinbit
from thinbit import ThinbitError

pytestmark = pytest.mark.filterwarnings("error:thinbit")


def converted(family="smollm2", recipe="fp8", **options):
    model = build(family).train()
    thinbit.train.convert(model, recipe, min_features=0, **options)
    return model


def tokens(*shape):
    return torch.randint(320, shape or (2, 19))


CASES = [*(("smollm2", recipe) for recipe in RECIPES), *((family, "fp8:row") for family in TRAINED)]


@pytest.mark.parametrize(("family", "recipe"), dict.fromkeys(CASES))
def test_step_matches_transformers_with_rounded_products(family, recipe):
    """One block: the few values that the two round differently grow in each product after them."""
    model, ids, mask = build(family, num_hidden_layers=1).train(), tokens(), torch.ones(2, 19, dtype=torch.long)
    reference, mask[1, :4] = emulate(copy.deepcopy(model), recipe, fused=family != "biases"), 0
    plan = thinbit.train.convert(model, recipe, min_features=0)
    assert plan.notes[0].startswith("Not fused" if family == "biases" else "Fused 1 of 1")
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    arguments = {"attention_mask": mask, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    assert_near(gradients(model, ids, **arguments), gradients(reference, ids, **arguments), 0.02)


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_a_model_learns_as_in_float(recipe):
    ids, losses = (torch.arange(33) * torch.arange(1, 9)[:, None]) % 64, []
    for each in ("bf16", recipe):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, **sizes))
        thinbit.train.convert(model, each, min_features=0)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
        for _ in range(30):
            loss = gradients(model, ids, torch.bfloat16)["loss"]
            optimizer.step()
        losses.append(float(loss))
    assert losses[0] < 2.5 and losses[1] == pytest.approx(losses[0], rel=0.05) and losses[1] != losses[0]


def test_parameters_and_checkpoints_are_untouched_and_bf16_undoes_it(tmp_path):
    model, ids = build("qwen3").train(), tokens()
    parameters, state, classes = list(model.parameters()), model.state_dict(), list(map(type, model.modules()))
    expected, random_state = gradients(model, ids), torch.get_rng_state()
    thinbit.train.convert(model, "mxfp4")
    thinbit.train.convert(model, "fp8", min_features=0)
    assert not torch.equal(gradients(model, ids)["loss"], expected["loss"])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(one is other for one, other in zip(model.parameters(), parameters, strict=True))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), state, rtol=0, atol=0)
    assert "train.convert(model, 'bf16')" in thinbit.Plan.of(model)["model.layers.0.mlp.up_proj"].reason
    thinbit.train.convert(model, "bf16")
    assert list(map(type, model.modules())) == classes
    assert_near(gradients(model, ids), expected, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(reentrant):
    model, ids = converted(), tokens()
    expected = gradients(model, ids, torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype) or tensor, lambda x: x):
        model(ids, labels=ids)
    assert torch.float8_e4m3fn not in saved
    assert_near(gradients(model, ids, torch.bfloat16), expected, 0)


def test_compiles_to_one_graph_for_all_sizes():
    torch._dynamo.reset()
    model = build("qwen2", num_hidden_layers=1, use_cache=False).train()
    thinbit.train.convert(model, "fp8", min_features=0)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for ids, stance in ((tokens(2, 19), "default"), (tokens(3, 32), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            found = {name.removeprefix("_orig_mod."): each for name, each in gradients(compiled, ids).items()}
        assert_near(found, gradients(model, ids), 1e-5)


def test_inductor_takes_the_operators():
    model, x = mlp(40, 50, 30), torch.randn(7, 40)
    thinbit.train.convert(model, "mxfp8")
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    found = torch.autograd.grad(torch.compile(model, fullgraph=True)(x).sum(), model.parameters())
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("recipe", "autocast", "dtype"),
    [
        ("fp8", torch.bfloat16, torch.bfloat16),
        ("fp8", torch.float16, torch.float32),
        ("mxfp8", torch.bfloat16, torch.float32),
    ],
    ids=str,
)
def test_only_fp8_under_bfloat16_narrows_the_hidden_state(recipe, autocast, dtype):
    model, ids = converted("gemma3", recipe), tokens()
    expected = model.model(ids).last_hidden_state
    with torch.autocast("cpu", autocast):
        found = model.model(ids, output_hidden_states=True)
    assert {each.dtype for each in found.hidden_states[1:-1]} == {dtype}
    assert found.last_hidden_state.dtype == torch.float32
    assert relative(found.last_hidden_state, expected) < 0.15


def test_a_block_saves_its_activations_mostly_in_eight_bits():
    model, ids, sizes = build("smollm2", num_hidden_layers=1).train(), tokens(2, 64), []
    for recipe in ("bf16", "fp8"):
        thinbit.train.convert(model, recipe, min_features=0)
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x)
        with hooks, torch.autocast("cpu", torch.bfloat16):
            model.model(ids)
        storages = {each.untyped_storage() for each in saved} - {each.untyped_storage() for each in model.parameters()}
        sizes.append(sum(storage.nbytes() for storage in storages))
    fp8_weights = sum(each.numel() for each in model.model.layers.parameters() if each.dim() == 2)
    assert sizes[1] - fp8_weights < 0.5 * sizes[0]


class TestLoss:
    def float_blocks(self, family="qwen3"):
        model = build(family).train()
        reference = copy.deepcopy(model)
        thinbit.train.convert(model, "fp8")  # all too small
        return model, reference

    @pytest.mark.parametrize("family", ["smollm2", "qwen3"], ids=["tied", "untied"])
    @pytest.mark.parametrize("option", ["none", "num_items_in_batch", "shift_labels", "ignore_index"])
    def test_matches_transformers(self, monkeypatch, family, option):
        monkeypatch.setitem(thinbit.train.loss.CHUNK_LOGITS, "cpu", 1)
        (model, reference), ids = self.float_blocks(family), tokens(3, 50)
        values = {"num_items_in_batch": torch.tensor(11), "shift_labels": tokens(3, 50), "ignore_index": int(ids[0, 9])}
        arguments = {option: values[option]} if option in values else {"labels": ids.masked_fill(ids < 99, -100)}
        assert_near(gradients(model, ids, **arguments), gradients(reference, ids, **arguments), 1e-4)

    def test_logits_never_exist_whole(self, monkeypatch):
        from thinbit.kernels.elementwise import training_reference as plain

        monkeypatch.setitem(thinbit.train.loss.CHUNK_LOGITS, "cpu", 1)
        (model, _), ids, heights, stock = self.float_blocks(), tokens(3, 50), [], plain.cross_entropy
        monkeypatch.setattr(plain, "cross_entropy", lambda *given: (heights.append(len(given[0])), stock(*given)))

        class NoLogits(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                assert not isinstance(result, torch.Tensor) or result.numel() != 150 * 320
                return result

        with NoLogits():
            gradients(model, ids)
        assert heights == [64, 64, 22]

    def test_logits_are_there_unless_it_trains_on_labels(self):
        (model, reference), ids = self.float_blocks(), tokens()
        output, expected = model(ids, labels=ids, output_hidden_states=True), reference(ids, labels=ids)
        assert output.logits is None and len(output.hidden_states) == 3
        assert model(ids, labels=ids, return_dict=False)[0] == output.loss
        assert torch.equal(model(ids).logits, expected.logits)
        assert torch.equal(model.eval()(ids, labels=ids).logits, expected.logits)
        thinbit.train.convert(model.train(), "fp8", fuse_loss=False)
        assert torch.equal(model(ids, labels=ids).logits, expected.logits)

    def test_an_fp8_head_changes_only_gradients_and_only_up_to_its_limit(self, monkeypatch):
        model, ids = converted("qwen3"), tokens()
        in_fp8 = gradients(model, ids)
        monkeypatch.setattr(thinbit.train.loss, "MAX_CODES", ids.numel() * 320 - 1)
        in_float = gradients(model, ids)
        assert torch.equal(in_fp8["loss"], in_float["loss"])
        assert 0.01 < relative(in_fp8["lm_head.weight"], in_float["lm_head.weight"]) < 0.07

    @pytest.mark.parametrize("fp8_head", [False, True])
    def test_bad_labels(self, fp8_head):
        model, ids = converted("qwen3") if fp8_head else self.float_blocks()[0], tokens()
        assert gradients(model, ids, labels=ids + 320)["lm_head.weight"].isnan().all()
        ignored = gradients(model, ids, labels=torch.full_like(ids, -100))
        assert ignored.pop("loss").isnan() and not any(each.any() for each in ignored.values())
        with pytest.raises(ThinbitError, match="labels: expected int64"):
            model(ids, labels=ids[:, 1:])


@pytest.mark.parametrize("recipe", ["fp8", "fp8:row", "mxfp4"])
def test_a_gradient_that_is_not_finite_reaches_every_parameter_below(recipe):
    model = converted(recipe=recipe).model
    hidden = model.layers[0](*(x := [torch.randn(1, 5, 192)]), position_embeddings=model.rotary_emb(*x, tokens(1, 5)))
    grad = torch.ones_like(hidden)
    grad[0, 2, 3] = torch.inf
    hidden.backward(grad)
    assert not any(parameter.grad.isfinite().all() for parameter in model.layers[0].parameters())


def test_a_cache_gives_the_logits_of_the_whole_sequence():
    model, ids = converted("mistral", "mxfp8").eval(), tokens(1, 12)
    with torch.no_grad():
        cache = hf.DynamicCache(config=model.config)
        model(ids[:, :11], None, None, cache)
        assert relative(model(ids[:, 11:], None, None, cache).logits[0, 0], model(ids).logits[0, -1]) < 0.02


def test_a_hook_added_later_is_called_with_a_warning():
    model, ids, seen = converted(recipe="mxfp8"), tokens(), []
    expected = gradients(model, ids)
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: seen.append("up"))
    model.lm_head.register_forward_hook(lambda *_: seen.append("head"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_near(gradients(model, ids), expected, 0.05)
    assert seen == ["up", "head"]
    assert "mlp.up_proj has a hook" in str(caught[1].message) and "head has a hook" in str(caught[0].message)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_global_hook_sees_every_module_that_it_sees_in_float(kind, when):
    model, ids, seen = build("qwen3", num_hidden_layers=1).train(), tokens(), set()
    inner = {*model.model.layers[0].modules(), model.lm_head}
    register = getattr(torch.nn.modules.module, f"register_module_{kind}_hook")
    if when == "after":
        thinbit.train.convert(model, "mxfp8")
    with register(lambda module, *_: seen.add(module)), warnings.catch_warnings(record=True, action="always") as caught:
        notes = thinbit.train.convert(model, "mxfp8").notes if when == "before" else ()
        gradients(model, ids)
    assert seen >= inner
    assert any("global module hook" in str(text) for text in (*notes, *(each.message for each in caught)))


def test_a_model_whose_accelerate_hooks_were_removed_trains_like_any_other():
    model, ids = build("smollm2").train(), tokens()
    reference = copy.deepcopy(model)
    for module in model.modules():
        add_hook_to_module(module, ModelHook())
    remove_hook_from_module(model, recurse=True)
    assert thinbit.train.convert(model, "mxfp4") == thinbit.train.convert(reference, "mxfp4")
    assert_near(gradients(model, ids), gradients(reference, ids), 0)
    assert model(ids, labels=ids).logits is None


def test_trainer_accumulates_and_evaluates(tmp_path):
    data, histories = [{"input_ids": row, "labels": row, "unused": "text"} for row in tokens(8, 16)], []
    for recipe in ("bf16", "mxfp8"):
        torch.manual_seed(0)
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "use_cpu": True}
        settings |= {"learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no", "gradient_checkpointing": True}
        model = converted("llama2", recipe)
        trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, **settings), train_dataset=data, eval_dataset=data)
        trainer.train()
        trainer.evaluate()
        histories.append([row[key] for row in trainer.state.log_history for key in ("loss", "eval_loss") if key in row])
    assert len(histories[1]) == 5 and histories[1] == pytest.approx(histories[0], rel=0.03)


class TestPlan:
    def test_says_why_each_layer_stays(self, tmp_path):
        model = nn.ModuleDict({"a": nn.Linear(512, 512), "b": nn.Linear(512, 8), "c": nn.Linear(512, 512)})
        model["attention"] = nn.MultiheadAttention(512, 2)
        plan = thinbit.train.convert(model, "FP8:Row", skip="c")
        assert [layer.scheme for layer in plan] == ["fp8+fp8", *["float"] * 4]
        assert "too small" in plan["b"].reason and plan["c"].reason == "skipped"
        assert "never calls" in plan["attention.out_proj"].reason and "emulated" in plan.notes[-1]
        plan.save(tmp_path / "plan.json")
        assert thinbit.Plan.load(tmp_path / "plan.json") == plan

    def test_narrow_keys_and_values_join_the_queries_only_in_a_fused_block(self):
        plan = thinbit.train.convert(build("smollm2"), "fp8", min_features=100, skip="model.layers.1.mlp.down_proj")
        keys = [plan[f"model.layers.{index}.self_attn.k_proj"] for index in range(2)]
        assert keys[0].reason is None and "too small" in keys[1].reason and "head" in plan["lm_head"].reason
        assert plan.notes[1] == "Not fused in 1 of 2 blocks: some of its linear layers stay in float."

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"recipe": "mxfp5"}, "Did you mean"),
            ({"recipe": None}, "expected a string"),
            ({"recipe": "fp8", "stochastic_rounding": True}, "only the MX"),
            ({"recipe": "fp8", "min_features": -1}, "min_features"),
            ({"recipe": "fp8", "skip": "nothing"}, "matches no layer"),
        ],
    )
    def test_a_refusal_leaves_the_model_as_it_was(self, arguments, message):
        model, ids = converted(recipe="mxfp4"), tokens()
        before = model(ids).logits
        with pytest.raises(ThinbitError, match=message):
            thinbit.train.convert(model, **arguments)
        assert torch.equal(model(ids).logits, before)

    def test_quantized_and_fused_models_are_refused(self):
        for prepare, message in ((lambda model: thinbit.quantize(model, "int8"), "quantized"), (thinbit.fuse, "fuse")):
            prepare(model := build("smollm2"))
            with pytest.raises(ThinbitError, match=message):
                thinbit.train.convert(model, "fp8")

    def test_an_untied_head_of_any_model_stays(self):
        plan = thinbit.train.convert(nn.Sequential(nn.Embedding(99, 32), nn.Linear(32, 32), nn.Linear(32, 99)), "mxfp4")
        assert plan["1"].reason is None and "head" in plan["2"].reason


@pytest.mark.parametrize("make", [pixart, other])
def test_converting_never_undoes_diffusion_optimize(make):
    pipeline = make()
    thinbit.diffusion.optimize(pipeline, fuse=make is pixart, compile=False)
    classes, expected = list(map(type, pipeline.transformer.modules())), draw(pipeline)
    with pytest.raises(ThinbitError, match=r"diffusion\.optimize"):
        thinbit.train.convert(pipeline.transformer, "mxfp4")
    thinbit.train.convert(pipeline.transformer, "bf16")
    assert list(map(type, pipeline.transformer.modules())) == classes and torch.equal(draw(pipeline), expected)


def test_undoing_reaches_forwards_that_a_wrapper_has_kept():
    model, ids = build("smollm2").train(), tokens()
    expected = model(ids, labels=ids).logits
    thinbit.train.convert(model, "mxfp4")
    for module in (model, model.model.layers[0], model.model.layers[1].mlp.up_proj):
        module.forward = module.forward  # as accelerate does
    prune.identity(model.model.layers[1].mlp.down_proj, "weight")
    thinbit.train.convert(model, "bf16")
    assert torch.equal(model(ids, labels=ids).logits, expected)


@torch.no_grad()
def test_torchs_encoder_evaluates_a_padded_batch():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    thinbit.train.convert(model, "mxfp8")
    assert 1e-3 < relative(model(x, src_key_padding_mask=padding), expected) < 0.05
    thinbit.train.convert(model, "bf16")
    assert not model.layers[0].linear1._forward_pre_hooks
