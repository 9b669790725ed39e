import copy
import math
import re
import threading

import pytest
import torch
import transformers as hf
from families import FAMILIES, SIZES, build, random_prompts, randomized, with_lora
from support import mlp, save_with_tokenizer, snapshot, tiny

import thinbit
from thinbit import Generator, ThinbitError

pytestmark = pytest.mark.filterwarnings("ignore:Generating through transformers")
EITHER_LOOP = pytest.mark.parametrize("kind", ["llama", "gpt2"])


def model_of(kind):
    return build("llama3") if kind == "llama" else tiny(kind, initializer_range=0.3, eos_token_id=None)


@torch.no_grad()
def likeliest(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids


class Recorder:
    def __init__(self, on_put=lambda: None):
        self.values, self.ended, self.on_put = [], 0, on_put

    def put(self, value):
        self.values.append(value.tolist())
        if len(self.values) > 1:
            self.on_put()

    def end(self):
        self.ended += 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_those_of_transformers(family):
    model, ids = build(family), torch.randint(320, (2, 11))
    generator = Generator(model)
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=15, do_sample=False)
    assert torch.equal(generator.generate(ids, max_new_tokens=15), expected)
    assert generator.loop == "fused" and len(generator.notes) == (family == "gpt_oss")  # its experts are transposed


@EITHER_LOOP
def test_a_row_of_a_batch_matches_its_prompt_alone_in_every_form(kind):
    model, prompts = model_of(kind), random_prompts(3, 9, 1)
    model.generation_config.repetition_penalty, model.generation_config.do_sample = 5.0, True
    generate, expected = Generator(model).generate, [likeliest(model, prompt, 6) for prompt in prompts]
    assert generate(prompts, 6) == expected and generate(prompts[1], 6) == expected[1]
    assert generate(torch.tensor(prompts[0], dtype=torch.int32), 6).tolist() == expected[0]
    assert [row.tolist() for row in generate([torch.tensor(prompt) for prompt in prompts], 6)] == expected
    assert generate(prompts, 0) == prompts and model.generation_config.repetition_penalty == 5.0
    for side in ("left", "right"):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -100, side)
        result = generate(ids, 6, attention_mask=ids >= 0)
        assert torch.equal(result[:, :9], ids) and result[:, 9:].tolist() == [row[-6:] for row in expected]


@EITHER_LOOP
def test_rows_stop_and_stream_as_in_transformers(kind):
    model, ids = model_of(kind), torch.randint(320, (3, 5))
    endless = Generator(model).generate(ids, 12)
    model.generation_config.eos_token_id = [int(endless[0, 7]), int(endless[1, 10]), int(endless[2, 12])]
    ours, theirs = Recorder(), Recorder()
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, streamer=theirs)
    assert torch.equal(Generator(model).generate(ids, 12, streamer=ours), expected) and expected.shape[1] <= 13
    assert (ours.values, ours.ended) == (theirs.values, 1)
    assert torch.equal(Generator(model).generate(ids, 12, stop_tokens=()), endless)
    assert Generator(model).generate(ids[0].tolist(), 12, stop_tokens=endless[0, 5]) == endless[0, :6].tolist()


@EITHER_LOOP
def test_a_seed_repeats_and_nothing_global_changes(kind):
    model, prompts = model_of(kind), random_prompts(4) * 2
    generator, before, state = Generator(model), snapshot(model), torch.get_rng_state()
    runs = [
        generator.generate(prompts, 20, temperature=2.0, top_p=0.99, seed=seed)
        for seed in (1, 1, 1 + 2**32, None, None)
    ]
    assert runs[0] == runs[1] and len({str(run) for run in runs}) == 4 and runs[0][0] != runs[0][1]
    assert generator.generate(prompts, 5, temperature=3.0, top_k=1) == generator.generate(prompts, 5)
    assert snapshot(model) == before and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.model.layers[1].mlp.register_forward_hook(lambda *a: -a[2]), "layers.1.mlp has a hook"),
        (lambda model: setattr(model.model.norm, "forward", torch.tanh), "model.norm has its forward replaced"),
        (lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()), "act_fn is a .*Tanh"),
        (lambda model: setattr(model.model.layers[0], "mlp", torch.nn.Linear(128, 128)), "modules are not those"),
        (lambda model: setattr(model.model.layers[0].self_attn, "v_proj", torch.nn.Linear(128, 128)), "are not those"),
    ],
)
def test_a_changed_model_goes_through_transformers_and_says_why(change, reason):
    model, (prompt,) = build("qwen3"), random_prompts(6)
    thinbit.fuse(model)
    generator = Generator(model)
    model(torch.tensor([prompt]), output_hidden_states=True)
    before = generator.generate(prompt, 8)
    assert generator.loop == "fused"
    change(model)
    with pytest.warns(UserWarning, match=reason):
        assert generator.generate(prompt, 8) == likeliest(model, prompt, 8) != before
    assert generator.loop == "transformers" and re.search(reason, generator.notes[0])


def test_a_blocks_own_scale_and_epsilon_are_followed():
    model, (prompt,) = build("qwen3"), random_prompts(6)
    generator = Generator(model)
    before = generator.generate(prompt, 8)
    model.model.layers[1].self_attn.scaling, model.model.layers[0].input_layernorm.variance_epsilon = 0.01, 9.0
    assert generator.generate(prompt, 8) == likeliest(model, prompt, 8) != before and generator.loop == "fused"


def test_a_patched_class_goes_through_transformers(monkeypatch):
    model = build("llama2")
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
    with pytest.warns(UserWarning, match="mlp has its forward replaced"):
        assert Generator(model).generate([1, 2], 6) == likeliest(model, [1, 2], 6)


@pytest.mark.parametrize(("rope", "loop"), [("linear", "fused"), ("yarn", "fused"), ("dynamic", "transformers")])
def test_stretched_rope_reaches_past_the_configs_length(rope, loop):
    settings = {"rope_type": rope, "factor": 4.0, "rope_theta": 1e4}
    model, ids = build("llama2", max_position_embeddings=16, rope_parameters=settings), torch.randint(320, (1, 30))
    generator, expected = Generator(model), copy.deepcopy(model).generate(ids, max_new_tokens=9)
    assert torch.equal(generator.generate(input_ids=ids, max_new_tokens=9), expected)
    assert generator.loop == loop
    with pytest.raises(ThinbitError, match="context of 64"):
        generator.generate(ids, 35)


def test_a_model_that_cannot_skip_padding_runs_its_rows_alone():
    model, prompts = tiny("bart", init_std=0.3), random_prompts(2, 9)
    expected = [likeliest(model, prompt, 6) for prompt in prompts]
    assert Generator(model).generate(prompts, 6, stop_tokens=()) == expected
    stopped = Generator(model).generate(prompts, 6, stop_tokens=expected[0][2])
    assert stopped[0] == expected[0][:3] and len(stopped[1]) > 9


def test_dynamic_rope_keeps_nothing_of_a_longer_sequence():
    model, prompts = dynamic_rope(), random_prompts(150, 40, 20)
    expected = [copy.deepcopy(model).generate(torch.tensor([each]), max_new_tokens=12)[0].tolist() for each in prompts]
    generator = Generator(model)
    assert generator.generate(prompts[:2], 12) == expected[:2]
    assert generator.generate(prompts[2], 12) == expected[2] and generator.loop == "fused"


def test_neither_padding_nor_an_earlier_call_enters_a_state_that_a_module_keeps():
    config = hf.RecurrentGemmaConfig(**SIZES | {"num_hidden_layers": 3}, lru_width=128, tie_word_embeddings=False)
    model, prompts = randomized(hf.RecurrentGemmaForCausalLM(config)), random_prompts(9, 2, 1)
    expected = [likeliest(model, prompt, 6) for prompt in prompts]
    generator = Generator(model)
    assert [generator.generate(prompt, 6) for prompt in prompts] == expected
    assert generator.generate(prompts, 6) == expected


def test_the_models_settings_stay_in_place_during_a_call():
    model, seen = model_of("gpt2"), []
    model.generation_config.update(eos_token_id=7, num_beams=3, min_new_tokens=2, suppress_tokens=list(range(300)))
    streamer = Recorder(lambda: seen.append(model.generation_config.eos_token_id))
    assert Generator(model).generate([1, 2], 3, stop_tokens=(), streamer=streamer) == likeliest(model, [1, 2], 3)
    assert seen == [7] * 3


def test_a_copy_generates_too():
    generator = Generator(build("llama2"))
    assert copy.deepcopy(generator).generate([1, 2], 5) == generator.generate([1, 2], 5)
    assert len({*generator.generate([1], 200, temperature=math.inf, seed=0)}) > 100


def test_other_architectures_and_features_are_named():
    for model, reason in (
        (tiny("gemma"), "no reader for GemmaForCausalLM"),
        (build("llama2", hidden_act="gelu"), "activation is GELU"),
    ):
        with pytest.warns(UserWarning, match=reason):
            assert Generator(model).generate([5, 6, 7], 4, stop_tokens=()) == likeliest(model, [5, 6, 7], 4)
        with pytest.raises(ThinbitError, match=f"kv_cache: .*{reason}"):
            Generator(model, kv_cache="fp8")


@pytest.mark.parametrize(("length", "loop"), [(5, "fused"), (12, "transformers"), (17, "fused")])
def test_longrope_leaves_the_loop_only_while_a_sequence_crosses_its_switch(length, loop):
    model, (prompt,) = build("phi3", original_max_position_embeddings=16), random_prompts(length)
    generator = Generator(model)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)[0].tolist()
    assert generator.generate(prompt, 9) == expected and generator.loop == loop


def test_a_long_prompt_does_not_switch_the_longrope_of_a_short_one():
    model, prompts = build("phi3", original_max_position_embeddings=32), random_prompts(40, 5)
    assert Generator(model).generate(prompts, 12, stop_tokens=()) == [likeliest(model, each, 12) for each in prompts]


def test_it_follows_the_model_through_quantizing():
    model, (prompt,) = build("smollm2"), random_prompts(5)
    generator = Generator(torch.compile(model))
    before = generator.generate(prompt, 20)
    thinbit.fuse(model)
    thinbit.quantize(model, "mxfp4")
    assert generator.generate(prompt, 20) == likeliest(model, prompt, 20) != before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": []}, "prompt is empty"),
        ({"ids": torch.zeros(1, 0, dtype=torch.long)}, "prompt is empty"),
        ({"ids": torch.zeros(0, 3, dtype=torch.long)}, "batch is empty"),
        ({"ids": [[1], []]}, "prompt 1 is empty"),
        ({"ids": [1, 320]}, "token id 320, which is out of range"),
        ({"ids": torch.tensor([[-1]])}, "token id -1"),
        ({"ids": torch.ones(1, 3)}, "not a list of integers"),
        ({"ids": [[1], 2]}, "not a list of integers"),
        ({"ids": "Hello"}, "got str"),
        ({"ids": torch.ones(1, 1, 1, dtype=torch.long)}, "shape"),
        ({"ids": [1] * 16385, "max_new_tokens": None}, "exceed the model's context of 16384"),
        ({"input_ids": [1]}, "once"),
        ({"stop_tokens": [320]}, "from 0 to 319"),
        ({"max_new_tokens": 16383}, "exceed the model's context"),
        ({"max_new_tokens": 1.5}, "max_new_tokens"),
        ({"attention_mask": torch.ones(2)}, "attention_mask"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 1, "top_k": -1}, "top_k"),
        ({"temperature": 1, "top_p": 0}, "top_p"),
        ({"top_p": 0.9}, "no effect"),
        ({"seed": -1}, "seed"),
        ({"stop_tokens": ["\n"]}, "stop_tokens"),
        ({"streamer": print}, "streamer"),
    ],
)
def test_bad_input_is_refused_and_the_generator_still_works(arguments, message):
    model = build("llama2")
    generator = Generator(model)
    with pytest.raises(ThinbitError, match=message):
        generator.generate(**{"ids": [1, 2], "max_new_tokens": 3} | arguments)
    assert generator.generate([1, 2], 3) == likeliest(model, [1, 2], 3)


def test_too_little_memory_is_refused_and_the_generator_still_works():
    model, streamer = build("llama2", max_position_embeddings=2**42), Recorder()
    generator = Generator(model)
    with pytest.raises(ThinbitError, match="out of memory on cpu"):
        generator.generate([1, 2], 2**40, streamer=streamer)
    assert streamer.ended == 1 and generator.generate([1, 2], 3) == likeliest(model, [1, 2], 3)


@EITHER_LOOP
def test_logits_that_are_not_finite_are_refused(kind):
    model = model_of(kind)
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(ThinbitError, match="logits hold NaN"):
        Generator(model).generate([1, 2], 3)


def test_what_cannot_generate_is_refused():
    for model, message in ((mlp(4, 4), "cannot"), (tiny("bert"), "cannot"), (tiny("t5"), "encoder-decoder")):
        with pytest.raises(ThinbitError, match=message):
            Generator(model)
    with pytest.raises(ThinbitError, match="meta device"):
        Generator(tiny("llama").to("meta"))
    with pytest.raises(ThinbitError, match="kv_cache"):
        Generator(tiny("llama"), kv_cache="int4")


def test_a_streamer_cannot_call_back_in():
    generator = Generator(build("llama2"))
    with pytest.raises(ThinbitError, match="inside its own streamer"):
        generator.generate([1], 3, streamer=Recorder(lambda: generator.generate([2], 3)))
    assert len(generator.generate([1], 3)) == 4


def test_chat_applies_the_template_and_streams_text(tmp_path):
    model = build("llama2", vocab_size=257)
    tokenizer = hf.AutoTokenizer.from_pretrained(save_with_tokenizer(model, tmp_path))
    for generator, message in ((Generator(model), "needs a tokenizer"), (Generator(model, tokenizer), "no chat")):
        with pytest.raises(ThinbitError, match=message):
            generator.chat("Hi", streamer=(recorder := Recorder()))
        assert recorder.ended == 1
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}answer="
    prompt = tokenizer("user=Hi;answer=").input_ids
    expected = tokenizer.decode(likeliest(model, prompt, 9)[len(prompt) :])
    assert generator.chat("Hi", 9) == generator.chat([{"role": "user", "content": "Hi"}], 9) == expected
    streamer = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    threading.Thread(target=generator.chat, args=("Hi", 9), kwargs={"streamer": streamer}).start()
    assert "".join(streamer) == expected


@pytest.mark.parametrize("options", [{}, {"logprobs": 0}], ids=["static", "scheduled"])
def test_a_batch_of_chats_takes_tools_template_arguments_and_stop_strings(tmp_path, options):
    model = build("llama2", vocab_size=95)  # its tokens are the printable ASCII characters
    tokenizer = hf.AutoTokenizer.from_pretrained(save_with_tokenizer(model, tmp_path))
    tokenizer.chat_template = "{{ 'f' if tools }}{{ 'T' if enable_thinking }}:{{ messages[0].content }}"
    prompts = tokenizer(["fT:one", "fT:three"]).input_ids
    answers = [tokenizer.decode(likeliest(model, prompt, 12)[len(prompt) :]) for prompt in prompts]
    stop, generator = answers[0][5:7], Generator(model, tokenizer)
    options = options | {"stop": stop, "stop_tokens": ()}
    chats = ["one", [{"role": "user", "content": "three"}]]
    texts = generator.chat(chats, 12, tools=[{"name": "f"}], enable_thinking=True, **options)
    row = generator.generate(prompts[0], 12, **options)
    if "logprobs" in options:
        assert [each.token for each in row.logprobs] == row.output[6:] and len(texts.logprobs) == 2
        texts, row = texts.output, row.output
    assert texts == [answer.partition(stop)[0].replace("<end>", "") for answer in answers]
    assert tokenizer.decode(row[6:]) == answers[0].partition(stop)[0] + stop


def test_a_special_tokens_text_is_a_stop_string_too(tmp_path):
    model = build("llama2", vocab_size=95)
    generator = Generator(model, hf.AutoTokenizer.from_pretrained(save_with_tokenizer(model, tmp_path)))
    options = {"stop_tokens": (), "logit_bias": {0: 100}}
    assert generator.generate([5], 3, **options) == [5, 0, 0, 0]
    assert generator.generate([5], 3, stop="<end>", **options) == [5, 0]


def bamba():
    mixers = {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
    return randomized(hf.BambaForCausalLM(hf.BambaConfig(**SIZES, **mixers)))


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    return build("llama3", max_position_embeddings=32, rope_parameters=rope)


def dora_with_longrope():
    return with_lora(build("phi3", original_max_position_embeddings=16), use_dora=True)


def alora():
    return with_lora(build("qwen3"), "all-linear", alora_invocation_tokens=[4], task_type="CAUSAL_LM")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "lengths"), [(bamba, [12]), (dynamic_rope, [150, 40]), (dora_with_longrope, [12]), (alora, [5])]
)
def test_steps_through_the_models_own_forward_give_the_tokens_of_its_generate(make, lengths):
    torch.manual_seed(0)
    model, prompts = make(), [[*each[:2], 4, *each[3:]] for each in random_prompts(*lengths)]
    own = [copy.deepcopy(model).generate(input_ids=torch.tensor([each]), max_new_tokens=20) for each in prompts]
    found = Generator(model).generate(prompts, 20, stop_tokens=(), logprobs=0)
    assert found.output == [each[0].tolist() for each in own]
