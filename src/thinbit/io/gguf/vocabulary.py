"""A tokenizer in llama.cpp's terms. It is recognised by its steps, as transformers has loaded them."""

import json
from collections.abc import Iterator
from typing import Any

from gguf import Keys, TokenType

from thinbit.errors import ThinbitError
from thinbit.io.gguf.architectures import OTHER_FORMAT, Metadata

SPACE = "\u2581"
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LEAD, BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([CONTRACTIONS, LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", BLANKS])
QWEN2 = LLAMA3.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = "|".join(
    [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", BLANKS]
)
PRE_TOKENIZERS = {
    ((GPT2,), False): "gpt-2",
    ((r"\p{N}", GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "dbrx",
    ((QWEN2,), False): "qwen2",
    ((TEKKEN,), True): "tekken",
}
"""llama.cpp's names, by the patterns that split the text in turn, and by BPE's `ignore_merges`."""
IDLE_MERGE = "\t \t"
"""llama.cpp needs at least one merge. This one never applies, since byte-level BPE spells a tab otherwise."""
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, stop_ids: list[int]) -> None:
        """`size` is the model's number of embeddings, and `stop_ids` are those of its generation config."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ThinbitError(
                f"tokenizer: GGUF needs one that has a tokenizer.json, not a {type(tokenizer).__name__}. Pass "
                "tokenizer=TokenizersBackend.from_pretrained(...)."
            )
        self.notes: list[str] = []
        self.spec = json.loads(tokenizer.backend_tokenizer.to_str())
        self.bpe = self.spec["model"]
        if self.bpe["type"] != "BPE":
            raise _refusal(f"a {self.bpe['type']} model")
        for field in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if self.bpe.get(field):
                raise _refusal(f"BPE with {field}")
        self.normalizers = list(_steps(self.spec["normalizer"], "normalizers"))
        self.splitters = list(_steps(self.spec["pre_tokenizer"], "pretokenizers"))
        self.tokens, self.types = self._tokens(size)
        is_byte_level = any(step["type"] == "ByteLevel" for step in self.splitters)
        self.metadata = self._byte_level() if is_byte_level else self._sentencepiece()
        self.metadata |= {Keys.Tokenizer.LIST: self.tokens, Keys.Tokenizer.TOKEN_TYPE: list(map(int, self.types))}
        self.metadata |= self._special_ids(tokenizer, stop_ids) | _chat_templates(tokenizer.chat_template)

    def _tokens(self, size: int) -> tuple[list[str], list[TokenType]]:
        if (count := max(self.bpe["vocab"].values(), default=-1) + 1) > size:
            raise ThinbitError(f"tokenizer: has {count} tokens, and the model only {size}. Pass the model's own.")
        tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
        for token, index in self.bpe["vocab"].items():
            tokens[index], types[index] = token, TokenType.NORMAL
        added = self.spec["added_tokens"]
        for token in added:
            if token["id"] < size:
                tokens[token["id"]] = token["content"]
                types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        if extra := [token["content"] for token in added if token["id"] >= size]:
            self.notes.append(f"The model has no embedding for {extra[0]} or later tokens, so they are left out.")
        if odd := [token["content"] for token in added if token["lstrip"] or token["rstrip"] or token["single_word"]]:
            self.notes.append(f"llama.cpp ignores lstrip, rstrip and single_word, which tokens such as {odd[0]} set.")
        return tokens, types

    def _byte_level(self) -> Metadata:
        for step in self.normalizers:
            if step["type"] != "NFC":
                raise _refusal(f"the normalizer {step['type']}")
            self.notes.append("llama.cpp does not normalize text. Give it NFC, as most text is, for the same tokens.")
        patterns = tuple(filter(None, map(_pattern, self.splitters)))
        ignore_merges = bool(self.bpe.get("ignore_merges"))
        if (name := PRE_TOKENIZERS.get((patterns, ignore_merges))) is None:
            raise _refusal(f"a pre-tokenizer that splits by {list(patterns)}, with ignore_merges={ignore_merges}")
        return {
            Keys.Tokenizer.MODEL: "gpt2",
            Keys.Tokenizer.PRE: name,
            Keys.Tokenizer.MERGES: [" ".join(pair) for pair in self.bpe["merges"]] or [IDLE_MERGE],
        }

    def _sentencepiece(self) -> Metadata:
        """llama.cpp merges the neighbours that make the token with the highest score, so a score is minus a rank."""
        vocab, prefix = self.bpe["vocab"], self._adds_space()
        # Some conversions spell a byte such as the tab as the character itself, which llama.cpp finds too.
        covered = (token in vocab or (byte < 0x80 and chr(byte) in vocab) for byte, token in enumerate(BYTES))
        if not self.bpe.get("byte_fallback") or not all(covered):
            raise _refusal("BPE that is neither byte-level nor has a token for every byte to fall back on")
        for token in vocab.keys() & BYTES:
            self.types[vocab[token]] = TokenType.BYTE
        for token in self.spec["added_tokens"]:
            index = token["id"]
            if index < len(self.types) and self.types[index] == TokenType.USER_DEFINED and SPACE in token["content"]:
                # llama.cpp looks for added tokens in the raw text, and prints them as they are.
                if token["normalized"] and self.normalizers:
                    self.tokens[index] = token["content"].replace(SPACE, " ")
                elif token["content"] in vocab:
                    self.types[index] = TokenType.NORMAL
        merges = list(map(tuple, self.bpe["merges"]))
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        if example := self._without_merge(set(merges)):
            self.notes.append(
                f"llama.cpp merges any two tokens that spell a third, such as {example!r}, and this tokenizer does "
                "not. Some words will get other tokens."
            )
        return {
            Keys.Tokenizer.MODEL: "llama",
            Keys.Tokenizer.PRE: "default",
            Keys.Tokenizer.SCORES: [-float(ranks.get(token, len(merges))) for token in self.tokens],
            Keys.Tokenizer.ADD_PREFIX: prefix,
        }

    def _without_merge(self, merges: set[tuple[str, ...]]) -> str | None:
        normal = {token: None for token, kind in zip(self.tokens, self.types, strict=True) if kind == TokenType.NORMAL}
        pairs = ((token[:cut], token[cut:]) for token in normal for cut in range(1, len(token)))
        return next((a + b for a, b in pairs if a in normal and b in normal and (a, b) not in merges), None)

    def _adds_space(self) -> bool:
        """Whether a space goes before the text. Refuses any step but that, and the replacing of spaces."""
        prefix = replaced = False
        for step in (*self.normalizers, *self.splitters):
            on_spaces = step.get("pattern") == {"String": " "}
            if step == {"type": "Prepend", "prepend": SPACE}:
                prefix = True
            elif step["type"] == "Replace" and on_spaces and step["content"] == SPACE:
                replaced = True
            elif step["type"] == "Metaspace" and step["replacement"] == SPACE and not step["split"]:
                replaced = True
                if step["prepend_scheme"] != "never":
                    prefix = True
                    self.notes.append(
                        "llama.cpp puts a space before every text and after every special token, as SentencePiece "
                        "does. transformers does not always, so tokens can differ in those places."
                    )
            elif not (step["type"] == "Split" and on_spaces and replaced):  # no space is left for it to split at
                raise _refusal(f"the step {json.dumps(step, ensure_ascii=False)}")
        if not replaced:
            raise _refusal(f"BPE that is neither byte-level nor writes spaces as {SPACE}")
        return prefix

    def _special_ids(self, tokenizer: Any, stop_ids: list[int]) -> Metadata:
        encoding = tokenizer("a", return_special_tokens_mask=True)
        ids, mask = encoding["input_ids"], encoding["special_tokens_mask"]
        start = [*mask, 0].index(0)
        before, after = ids[:start], ids[start + mask.count(0) :]
        if len(before) > 1 or after not in ([], [tokenizer.eos_token_id]):
            raise _refusal(f"a post-processor that puts {before} before a text and {after} after it")
        stops = [index for index in dict.fromkeys([tokenizer.eos_token_id, *stop_ids]) if index is not None]
        stop_keys = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
        if not stops:
            self.notes.append("The model has no eos token, so llama.cpp will stop at one of its own choice.")
        if more := stops[len(stop_keys) :]:
            self.notes.append(f"GGUF holds three stop tokens. Give llama.cpp the others as stop strings: {more}.")
        special = {
            Keys.Tokenizer.BOS_ID: before[0] if before else tokenizer.bos_token_id,
            Keys.Tokenizer.UNK_ID: tokenizer.unk_token_id,
            Keys.Tokenizer.PAD_ID: tokenizer.pad_token_id,
            **dict(zip(stop_keys, stops, strict=False)),
        }
        metadata = {key: index for key, index in special.items() if index is not None and 0 <= index < len(self.tokens)}
        return metadata | {Keys.Tokenizer.ADD_BOS: bool(before), Keys.Tokenizer.ADD_EOS: bool(after)}


def _chat_templates(templates: str | dict[str, str] | None) -> Metadata:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates or ""}
    metadata: Metadata = {Keys.Tokenizer.CHAT_TEMPLATE: named.pop("default", "")}
    metadata[Keys.Tokenizer.CHAT_TEMPLATES] = list(named)
    metadata |= {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): text for name, text in named.items()}
    return {key: value for key, value in metadata.items() if value}


def _steps(step: dict[str, Any] | None, children: str) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for child in step[children]:
            yield from _steps(child, children)
    elif step:
        yield step


def _pattern(step: dict[str, Any]) -> str | None:
    """The regular expression whose matches a step of a byte-level pre-tokenizer isolates, if it splits at all."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return GPT2 if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return r"\p{N}"
    # To remove what does not match is the same as to isolate what does, since these patterns cover every character.
    isolates = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if step["type"] == "Split" and isolates and "Regex" in step["pattern"]:
        return str(step["pattern"]["Regex"])
    raise _refusal(f"the pre-tokenizer {json.dumps(step, ensure_ascii=False)}")


def _refusal(what: str) -> ThinbitError:
    return ThinbitError(f"tokenizer: thinbit knows no tokenizer of llama.cpp that matches {what}. {OTHER_FORMAT}")
