"""Small models and tokenizers of each kind that GGUF holds."""

import json
from functools import cache

import families
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from thinbit.io.gguf import FILE, GgufExport

SIZE = 512
PROSE = (
    "The quick brown fox doesn't jump over 1234567 lazy dogs. They're asleep,   and it's 10:45!\n\n"
    "def main():\n    return [x * 2 for x in range(100)]  # HTTPServer/path\n"
    "Über naïve cafés, the weather in 2024 was rather warm; we'll see what the others think then.\n"
)
AWKWARD = (
    f"{PROSE}THEY'RE   12345 6  78\tand\r\n\r\n x  \n 日本語 🙂‍↔️ ½ ٣٤ a\u00a0b"
    " ...!!/\n\\n <end>the<tool> the <end> \x7f  "
)
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
MODELS = {
    "llama2": {},
    "llama3": {"rope_parameters": families.FAMILIES["llama3"][1]["rope_parameters"] | {"factor": 32.0}},
    "biases": {},
    "smollm2": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None, "intermediate_size": 96},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "qwen3_moe": {"moe_intermediate_size": 64, "norm_topk_prob": True},
    "gemma3": {"rope_parameters": GEMMA_ROPE, "head_dim": 64, "query_pre_attn_scalar": 40},
    "granite": {},
    "granite_moe": {"intermediate_size": 96, "tie_word_embeddings": True},
}
"""What each differs in from its namesake in `families`."""
MODELS["llama3"]["rope_parameters"]["original_max_position_embeddings"] = 32
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "llama2", "gemma")


def build(family, **overrides):
    return families.build(family, **{"vocab_size": SIZE} | MODELS.get(family, {}) | overrides)


def export(model, tokenizer, folder):
    """Returns the file and the notes."""
    folder.mkdir(exist_ok=True)
    exported = GgufExport(model, tokenizer)
    exported.write(folder)
    return folder / FILE, exported.notes


def tokenizer_of(kind="gpt-2"):
    tokenizer = _sentencepiece(kind) if kind in ("llama2", "gemma") else _byte_level(kind)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.add_tokens([hf.AddedToken("<tool>", normalized=False)])
    return tokenizer


@cache
def _trained(*, byte_level):
    """Nothing splits the text here, so merges cross the borders that tell pre-tokenizers apart."""
    tokenizer, text = Tokenizer(models.BPE()), PROSE.replace(" ", "▁")
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        text = f"{PROSE}  12345 6  78"
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=500 if byte_level else 200, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def _byte_level(kind):
    vocab, merges = _trained(byte_level=True)
    if kind == "qwen2":
        return hf.Qwen2Tokenizer(vocab=vocab, merges=merges)
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=kind in ("llama-bpe", "tekken")))
    first = {"gpt-2": [], "smollm": [pre_tokenizers.Digits(individual_digits=True)]}.get(kind)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=first is not None)
    first = (
        [pre_tokenizers.Split(Regex(TEKKEN if kind == "tekken" else LLAMA3), "isolated")] if first is None else first
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*first, last]), decoders.ByteLevel()
    if kind == "llama-bpe":
        tokenizer.add_special_tokens(["<s>"])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(vocab))])
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def _sentencepiece(kind):
    """As transformers converts one: every pair that spells a token is a merge, in the order of those tokens."""
    pieces = _trained(byte_level=False)[0]
    tokens = ["<unk>", "<s>", "<end>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(pieces, key=pieces.get)]
    vocab = {token: index for index, token in enumerate(tokens)}
    pairs = [(token[:cut], token[cut:]) for token in tokens[259:] for cut in range(1, len(token))]
    merges = [pair for pair in pairs if set(pair) <= vocab.keys()]
    if kind == "gemma":
        vocab["\t"] = vocab.pop("<0x09>")
        return hf.GemmaTokenizer(vocab=vocab, merges=merges, bos_token="<s>", eos_token="<end>", add_bos_token=True)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>")
