"""The loaded model as protocol adapters see it: its names, and its way of reading a prompt."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from pagefit.engine.request import ContextTooLong
from pagefit.models.chat import ChatTemplate, ConversationRejected, Message
from pagefit.models.tokenizer import Tokenizer
from pagefit.server.defaults import Defaults
from pagefit.server.errors import ApiError, from_refusal, invalid, shorten

_SLICE_CHARS = 2**19


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    vocab_size: int
    max_context: int
    defaults: Defaults = field(default_factory=Defaults, kw_only=True)
    loaded_at: int = field(default_factory=lambda: int(time.time()))

    def resolve(self, name: str | None) -> str:
        """The name to reply under."""
        if not name or name == "default_model":
            return self.names[0]
        if name in self.names:
            return name
        raise ApiError(
            f"The model '{shorten(name)}' is not served here. Ask for {' or '.join(self.names)}, "
            "or add the name with --served-model-name.",
            "model",
            "model_not_found",
            status=404,
        )

    def check_tokens(self, tokens: Sequence[int], param: str) -> None:
        if (token := max(tokens, default=0)) >= self.vocab_size:
            raise invalid(
                param, f"it has the token id {token}; the vocabulary is 0 to {self.vocab_size - 1}."
            )

    def encode_prompt(self, text: str, param: str) -> list[int]:
        self._refuse_if_far_too_long(text, param)
        return self.tokenizer.encode(text, add_bos=True)

    def encode_chat(self, messages: Sequence[Message], param: str) -> list[int]:
        if self.template is None:
            raise ApiError(
                f"{self.names[0]} has no chat template, so it is probably a base model. "
                "Use /v1/completions, or serve an instruction-tuned model.",
                param,
                "no_chat_template",
            )
        try:
            text = self.template.render(messages)
        except ConversationRejected as error:
            raise invalid(param, f"the model's chat template rejects them: {error}") from None
        self._refuse_if_far_too_long(text, param)
        return self.tokenizer.encode(text, add_bos=False)  # the template has placed it

    def _refuse_if_far_too_long(self, text: str, param: str) -> None:
        """Spare the tokenizer megabytes that cannot fit. The engine judges all closer cases."""
        tokens = 0
        for end in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
            tokens += len(self.tokenizer.encode(text[end - _SLICE_CHARS : end], add_bos=False))
            if tokens > 2 * self.max_context:
                refusal = ContextTooLong(
                    f"The prompt has about {tokens * len(text) // end:,} tokens and the context "
                    f"holds {self.max_context:,}. Shorten it."
                )
                raise from_refusal(refusal, param)
