"""Writing a language model as one GGUF file, for llama.cpp and Ollama."""

from thinbit.io.gguf.blocks import SCHEMES, file_bytes, refusal
from thinbit.io.gguf.export import FILE, GgufExport, check_model

__all__ = ["FILE", "SCHEMES", "GgufExport", "check_model", "file_bytes", "refusal"]
