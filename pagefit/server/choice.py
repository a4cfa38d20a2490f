"""One choice's engine events, turned into outputs: detokeniser, then stop strings."""

from pagefit.engine.request import Finished, Generated, PromptScored
from pagefit.models.detokenizer import Detokenizer
from pagefit.server.job import End, Output, Piece, PromptScores, Text
from pagefit.server.stop_strings import StopStrings


class Choice:
    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        stop_strings: StopStrings,
        stop_tokens: frozenset[int],
    ) -> None:
        self._index = index
        self._detokenizer = detokenizer
        self._stop_strings = stop_strings
        self._stop_tokens = stop_tokens
        self.generated_tokens = 0
        self.ended = False

    def advance(self, event: PromptScored | Generated | Finished) -> list[Output]:
        match event:
            case Generated():
                return self._add(event)
            case PromptScored():
                return [PromptScores(self._index, event.scores)]
            case Finished():
                self.ended = True
                return [*self._text(self._stop_strings.flush()), End(self._index, event.reason)]

    def _add(self, generated: Generated) -> list[Output]:
        self.generated_tokens += 1
        if generated.token in self._stop_tokens:
            return []
        spelling, text = self._detokenizer.step(generated.token)
        piece = Piece(generated.token, spelling, text, generated.score)
        outputs = self._text(self._stop_strings.push(piece))
        if self._stop_strings.hit is not None:
            self.ended = True
            outputs.append(End(self._index, "stop", self._stop_strings.hit))
        return outputs

    def _text(self, pieces: list[Piece]) -> list[Output]:
        return [Text(self._index, pieces)] if pieces else []
