"""A conversation as the model expects to read it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pagefit.errors import StartupError
from pagefit.models.tokenizer import Tokenizer

_MARKER = re.compile(r"@message(\d+)@")


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


class ConversationRejected(Exception):
    """The template raised an error, or would have left a message out."""


class ChatTemplate:
    """A checkpoint's chat template, held to showing the model every message."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._source = source

    @cached_property
    def opener_tokens(self) -> int:
        """How many tokens open the assistant's turn. Once the turn is history they may differ:
        Qwen3.5 then leaves out its `<think>`."""
        hello = [Message("user", "Hello")]
        try:
            texts = self._apply(hello), self._apply(hello, opens_turn=False)
        except ConversationRejected:
            return 0
        opened, closed = (self._tokenizer.encode(text, add_bos=False) for text in texts)
        return max(len(opened) - len(closed), 0)

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt for the assistant's next turn, with its start token if it takes one."""
        rejections = []
        for arrangement in _arrangements(messages):
            try:
                self._check_nothing_is_dropped(arrangement)
                return self._apply(arrangement)
            except ConversationRejected as rejection:
                rejections.append(rejection)
        raise rejections[-1]

    def _check_nothing_is_dropped(self, messages: Sequence[Message]) -> None:
        # Markers stand in for the contents, which a template is free to trim or rewrite.
        marked = [replace(m, content=f"@message{i}@") for i, m in enumerate(messages)]
        shown = {int(index) for index in _MARKER.findall(self._apply(marked))}
        for index, message in enumerate(messages):
            if index not in shown:
                raise ConversationRejected(f"it would leave out a message of role {message.role}")

    def _apply(self, messages: Sequence[Message], *, opens_turn: bool = True) -> str:
        conversation = [{"role": m.role, "content": m.content} for m in messages]
        try:
            prompt: str = self._tokenizer.pretrained.apply_chat_template(
                conversation,
                chat_template=self._source,
                add_generation_prompt=opens_turn,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ConversationRejected(" ".join(str(error).split())) from error
        return prompt


def load_chat_template(tokenizer: Tokenizer, source: str | None = None) -> ChatTemplate | None:
    """`source` is Jinja text that replaces the checkpoint's. A base model has none of its own."""
    if not (source or tokenizer.pretrained.chat_template):
        return None
    template = ChatTemplate(tokenizer, source or None)
    try:
        template.render([Message("user", "Hello")])
    except ConversationRejected as error:
        raise StartupError(
            f"The model's chat template fails on a single user message: {error}"
        ) from error
    return template


def _arrangements(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The conversation as given, then for templates with one system turn, then with none."""
    yield messages
    if all(message.role != "system" for message in messages):
        return
    start = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    if start:
        yield [_merge("system", messages[:start]), *_system_as_user(messages[start:])]
    yield _system_as_user(messages)


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    """Each system message joins the user's turn beside it, so that roles still alternate."""
    turns: list[list[Message]] = []
    for message in messages:
        if turns and "assistant" not in (message.role, turns[-1][-1].role):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[0] if turn[0].role == "assistant" else _merge("user", turn) for turn in turns]


def _merge(role: Literal["system", "user"], messages: Sequence[Message]) -> Message:
    return Message(role, "\n\n".join(message.content for message in messages))
