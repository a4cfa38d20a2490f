"""One choice's outputs, gathered for a reply that is sent whole."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from pagefit.server.job import Arguments, CallEnd, CallStart, Output, Reasoning, Text


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # of a call's tool
    whole: bool = True  # only a call that was cut short is not
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments."""
        return "".join(self.parts)


def blocks_of(outputs: Iterable[Output]) -> list[Block]:
    """In the order in which the model wrote them."""
    blocks: list[Block] = []

    def extend(kind: Literal["reasoning", "text"], text: str) -> None:
        if not blocks or blocks[-1].kind != kind:
            blocks.append(Block(kind))
        blocks[-1].parts.append(text)

    for output in outputs:
        match output:
            case Text(text=text) if text:
                extend("text", text)
            case Reasoning():
                extend("reasoning", output.text)
            case CallStart():
                blocks.append(Block("call", output.name, whole=False))
            case Arguments():
                blocks[-1].parts.append(output.text)
            case CallEnd():
                blocks[-1].whole = True
    return blocks
