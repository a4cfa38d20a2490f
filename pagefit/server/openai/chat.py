"""/v1/chat/completions"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pagefit.models.chat import Message
from pagefit.models.tokenizer import Tokenizer
from pagefit.server.adapter import Json, Reply
from pagefit.server.errors import invalid, missing, shorten, unsupported
from pagefit.server.job import End, Job, Output, Piece, Text, text_of
from pagefit.server.openai.fields import MAX_TOP_LOGPROBS, Fields, GenerationFields, Integer
from pagefit.server.openai.unsupported import refuse_unsupported
from pagefit.server.openai.wire import OpenAIReply, finite, spelling_at
from pagefit.server.served_model import ServedModel

MAX_MESSAGES = 10_000
MAX_PARTS = 10_000

_NO_TOOLS = "This server has no tool calls, so send the exchange as plain text."


def _as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("it should be a string or a list of content parts")
    return content


class PartFields(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None


Parts = Annotated[
    list[PartFields], Field(max_length=MAX_PARTS, fail_fast=True), BeforeValidator(_as_parts)
]


class MessageFields(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts | None = None
    refusal: str = ""
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None
    images: Any = None


class ChatFields(GenerationFields):
    messages: list[MessageFields] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


def read_chat(body: Json, model: ServedModel) -> tuple[Job, Reply]:
    fields = ChatFields.read(body)
    name = model.resolve(fields.model)
    refuse_unsupported(body, {"echo": (False,)})
    if fields.top_logprobs and not fields.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true.")
    messages = [_message(given, f"messages[{i}]") for i, given in enumerate(fields.messages)]
    job = replace(
        fields.job([model.encode_chat(messages, "messages")], "messages", model),
        top_logprobs=fields.top_logprobs if fields.logprobs else None,
        unstable_tokens=model.template.opener_tokens if model.template else 0,
    )
    return job, ChatReply(fields, name, model.tokenizer)


def _message(given: MessageFields, param: str) -> Message:
    if given.role == "tool" or given.role == "function":
        raise invalid(f"{param}.role", f"'{given.role}' is not supported. {_NO_TOOLS}")
    for name in ("tool_calls", "function_call"):
        if getattr(given, name):
            raise unsupported(f"{param}.{name}", _NO_TOOLS)
    for name in ("audio", "images"):
        if getattr(given, name):
            raise unsupported(f"{param}.{name}", "This model reads only text.")
    if given.content is None and given.role != "assistant":
        raise missing(f"{param}.content")
    parts = enumerate(given.content or [])
    content = "".join(_part_text(part, f"{param}.content[{i}]") for i, part in parts)
    return Message("system" if given.role == "developer" else given.role, content or given.refusal)


def _part_text(part: PartFields, param: str) -> str:
    if part.type not in ("text", "refusal"):
        raise invalid(
            f"{param}.type",
            f"this model reads only text, and the part's type is '{shorten(part.type)}'.",
        )
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise missing(f"{param}.{part.type}")
    return text


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: ChatFields, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(fields, model_name, fields.n)
        self._tokenizer = tokenizer
        self._scored = fields.logprobs

    def _whole_choice(self, index: int, outputs: Sequence[Output]) -> Json:
        *_, end = outputs
        assert isinstance(end, End)
        pieces = [piece for out in outputs if isinstance(out, Text) for piece in out.pieces]
        return {
            "index": index,
            "message": {"role": "assistant", "content": text_of(pieces), "refusal": None},
            "logprobs": self._logprobs(pieces),
            "finish_reason": end.reason,
        }

    def _opening_choices(self) -> list[Json]:
        return [_delta(i, {"role": "assistant", "content": ""}) for i in range(self._choices)]

    def _streamed_choice(self, output: Output) -> Json:
        if isinstance(output, Text):
            content = {"content": text_of(output.pieces)}
            return _delta(output.index, content, logprobs=self._logprobs(output.pieces))
        assert isinstance(output, End)
        return _delta(output.index, {}, finish_reason=output.reason)

    def _empty_choice(self, index: int) -> Json:
        return _delta(index, {"content": ""})

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        if not self._scored:
            return None
        return {"content": [self._scored_token(piece) for piece in pieces], "refusal": None}

    def _scored_token(self, piece: Piece) -> Json:
        assert piece.score is not None
        return {
            **self._entry(piece, piece.token, piece.score.logprob),
            "top_logprobs": [self._entry(piece, *candidate) for candidate in piece.score.top],
        }

    def _entry(self, piece: Piece, token: int, logprob: float) -> Json:
        spelling = spelling_at(piece, token, self._tokenizer)
        return {
            "token": spelling.decode(errors="backslashreplace"),
            "logprob": finite(logprob),
            "bytes": None if self._tokenizer.is_special(token) else list(spelling),
        }


def _delta(
    index: int, delta: Json, *, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
