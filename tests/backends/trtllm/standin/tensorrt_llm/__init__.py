"""A strict stand-in for TensorRT-LLM, which generates with transformers. `bench` is how a test steers it."""

from .bench import VERSION as __version__  # noqa: F401, N811
