"""With mistral-common installed, a folder with tekken.json gets a tokenizer whose chat template is code."""

import json
import shutil
from importlib import resources
from pathlib import Path

import pytest
import transformers as hf

from thinbit.io.data.chat import token_ids
from thinbit.io.data.text import read_text

pytest.importorskip("mistral_common")
CHAT = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello to you"}]


def test_prompts_and_calibration_chats_get_mistrals_control_tokens(thinbit):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    hf.MistralForCausalLM(hf.MistralConfig(vocab_size=1 << 17, num_hidden_layers=1, **sizes)).save_pretrained("m")
    shutil.copy(resources.files("mistral_common") / "data/tekken_240911.json", "m/tekken.json")
    tokenizer = hf.AutoTokenizer.from_pretrained("m")
    answer = thinbit("generate", "m", "--prompt", "Hi there", "--max-new-tokens", "1", "--json")
    assert answer["prompt_tokens"] == len(tokenizer.apply_chat_template(CHAT[:1]).input_ids) == 5

    Path("chat.jsonl").write_text(json.dumps({"messages": CHAT}))
    (text,) = read_text(Path("chat.jsonl")).for_language_model(tokenizer)
    expected = hf.AutoTokenizer.from_pretrained("m", mode="finetuning").apply_chat_template(CHAT).input_ids
    assert token_ids(tokenizer, text) == expected
