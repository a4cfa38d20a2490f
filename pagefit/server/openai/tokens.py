"""/tokenize and /detokenize. OpenAI has neither, so they take vLLM's fields and llama.cpp's."""

from pydantic import AliasChoices, Field

from pagefit.server.adapter import Json
from pagefit.server.chat_job import chat_tokens
from pagefit.server.fields import Fields
from pagefit.server.job_fields import TokenId
from pagefit.server.openai.conversation import ConversationFields
from pagefit.server.served_model import ServedModel
from pagefit.server.unsupported import NOT_IN_CHAT, refuse_unsupported

MAX_TOKENS = 2**20


class _ModelFields(Fields):
    model: str | None = None


class _TextFields(Fields):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = Field(
        True, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )


class _TokenFields(_ModelFields):
    tokens: list[TokenId] = Field(max_length=MAX_TOKENS, fail_fast=True)


def tokenize(body: Json, model: ServedModel) -> Json:
    model.resolve(_ModelFields.read(body).model)
    if body.get("messages") is None:
        # llama.cpp adds no start token unless asked.
        text = _TextFields.read({"add_special": "content" not in body, **body})
        tokens = model.encode(text.prompt, "prompt", add_bos=text.add_special_tokens)
    else:
        refuse_unsupported(body, NOT_IN_CHAT)
        tokens = chat_tokens(ConversationFields.read(body).conversation(), model, "messages")
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_context}


def detokenize(body: Json, model: ServedModel) -> Json:
    fields = _TokenFields.read(body)
    model.resolve(fields.model)
    model.check_tokens(fields.tokens, "tokens")
    text = model.tokenizer.decode(fields.tokens)
    return {"prompt": text, "content": text}
