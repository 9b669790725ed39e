import contextlib
import http.client
import json
import threading
import time

import openai
import pytest
import torch
import transformers as hf
from support import save_with_tokenizer, tiny

from thinbit import Generator
from thinbit.serve.server import Server, bound_socket
from thinbit.serve.settings import Settings

TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments.city }}{% endfor %};{% endfor %}"
    "{% if enable_thinking %}<think>{% endif %}"
)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("served")
    model = tiny("llama", vocab_size=257, tie_word_embeddings=False, max_position_embeddings=4096)
    save_with_tokenizer(model, path)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return str(path)


@pytest.fixture(scope="session")
def model(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return hf.AutoTokenizer.from_pretrained(folder)


class Steered(Generator):
    """Gives its requests a logits processor, as no client can."""

    processor = None

    def request(self, *arguments, **options):
        return super().request(*arguments, **options, logits_processor=self.processor)


class Running:
    def __init__(self, server, generator, settings):
        self.server, self.generator = server, generator
        self.client = openai.OpenAI(base_url=server.url, api_key=settings.api_key or "none", max_retries=0, timeout=60)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.client.base_url.port, timeout=60)

    def send(self, path, body=None, **headers):
        with contextlib.closing(self.connect()) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not condition(health := self.send("/health")[1]):
            assert time.monotonic() < deadline, health
            time.sleep(0.005)


@pytest.fixture
def start(model, tokenizer):
    """Starts a server on a free port of 127.0.0.1, which ends with the test."""
    with contextlib.ExitStack() as stack:

        def call(model=model, tokenizer=tokenizer, **options):
            settings, generator = Settings(port=0, **options), Steered(model, tokenizer)
            server = Server("org/tiny", generator, tokenizer, stack.enter_context(bound_socket(settings)), settings)
            running = Running(server, generator, settings)
            (thread := threading.Thread(target=server.run)).start()
            stack.callback(thread.join)
            stack.callback(server.engine.stop)
            stack.callback(running.client.close)
            return running

        yield call
