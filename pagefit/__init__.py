"""An OpenAI-compatible LLM server on MLX that keeps its memory budget."""

__version__ = "0.1.0"
