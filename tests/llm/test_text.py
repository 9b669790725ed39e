import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from thinbit import ThinbitError
from thinbit.llm.prompts import read_chats, split_template_arguments
from thinbit.llm.text import Detokenizer, checked_stop

TEXTS = st.text("ab é世🙂\n", max_size=24)
TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }};{% endfor %}"
    "{% if enable_thinking is false %}quick{% endif %}{{ mood }}"
)


def byte_level():
    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "bÃ"]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [("a", "b"), ("b", "Ã")])
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def sentencepiece():
    """As Llama 2's, it drops a first space, and spells rare characters in byte tokens."""
    pieces = ["<end>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request):
    return request.param()


@given(text=TEXTS, stop=st.lists(st.text("ab é", min_size=1, max_size=3), max_size=1))
def test_pieces_join_to_the_text_before_the_stop_string(tokenizer, text, stop):
    stream = Detokenizer(tokenizer).stream(stop)
    pieces = [stream.add([token, 0, 9999]) for token in tokenizer.encode(text)]
    assert "".join(pieces) + stream.finish() == (text.split(stop[0])[0] if stop else text)
    assert stream.stopped == bool(stop and stop[0] in text)


@given(text=TEXTS, lost=st.integers(0, 40), size=st.integers(2, 6))
def test_the_text_does_not_depend_on_how_tokens_are_grouped(tokenizer, text, lost, size):
    tokens = [token for index, token in enumerate(tokenizer.encode(text)) if index != lost]
    single, grouped = Detokenizer(tokenizer).stream(), Detokenizer(tokenizer).stream()
    expected = "".join(single.add([token]) for token in tokens) + single.finish()
    pieces = [grouped.add(tokens[start : start + size]) for start in range(0, len(tokens), size)]
    assert ("".join(pieces) + grouped.finish(), grouped.tokens) == (expected, len(tokens))


@given(text=TEXTS)
def test_the_tokens_bytes_spell_the_text(tokenizer, text):
    spelt = b"".join(map(Detokenizer(tokenizer).bytes_of, tokenizer.encode(f"a{text}")))
    assert spelt.decode().removeprefix(" ") == f"a{text}"


def test_a_continuation_keeps_its_first_space(tokenizer):
    prompt, whole = tokenizer.encode("b世"), tokenizer.encode("b世 a世")
    assert Detokenizer(tokenizer).text(whole[len(prompt) :], after=prompt) == " a世"


def test_a_stop_string_ends_at_the_token_that_completes_it():
    tokenizer = byte_level()
    stream = Detokenizer(tokenizer, keep=["<end>"]).stream(["zz", " b"])
    assert (stream.add(tokenizer.encode("<end> béé")), stream.tokens) == ("<end>", 3)


@pytest.mark.parametrize("stop", ["", [""], 5, [None]])
def test_a_bad_stop_string_is_refused(stop):
    with pytest.raises(ThinbitError, match="stop: got"):
        checked_stop(stop)


def test_chats_take_batches_tools_and_template_arguments():
    tokenizer = byte_level()
    tokenizer.chat_template = TEMPLATE

    def texts(messages, **options):
        arguments, rest = split_template_arguments(tokenizer, options, ["seed"])
        prompts, is_batch = read_chats(tokenizer, messages, arguments)
        return list(map(tokenizer.decode, prompts)), is_batch, rest

    chat = [{"role": "user", "content": "x"}]
    assert texts("x") == texts(chat) == (["x;"], False, {})
    assert texts([chat, "y"], enable_thinking=False, seed=1) == (["x;quick", "y;quick"], True, {"seed": 1})
    assert texts("x", mood="!", mod="?") == texts("x", chat_template_kwargs={"mood": "!"}, mod="?")
    assert texts("x", tools=[{"type": "function", "function": {"name": "f"}}])[0] == ["[f]x;"]
    with pytest.raises(ThinbitError, match="no variable"):
        texts("x", chat_template_kwargs={"chat_template": "other"})
    tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(ThinbitError, match="ignores them"):
        texts("x", tools=[{"type": "function", "function": {"name": "f"}}])
