"""GGUF files, read as if they were the folder that they were converted from."""

from .config import gguf_config
from .paths import is_gguf
from .vocabulary import gguf_text_settings, gguf_tokenizer
from .weights import GgufWeights

__all__ = ["GgufWeights", "gguf_config", "gguf_text_settings", "gguf_tokenizer", "is_gguf"]
