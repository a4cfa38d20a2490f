"""One choice's engine events, turned into outputs: detokeniser, then stop strings."""

from pagefit.engine.request import Finished, Generated, PromptScored
from pagefit.models.detokenizer import Detokenizer
from pagefit.server.job import End, Output, Piece, PromptScores, Text
from pagefit.server.stop_strings import StopStrings
from pagefit.server.stops import Stops


class Choice:
    def __init__(self, index: int, detokenizer: Detokenizer, stops: Stops) -> None:
        self._index = index
        self._detokenizer = detokenizer
        self._stop_strings = StopStrings(stops)
        self._stop_tokens = stops.tokens
        self.generated_tokens = 0
        self.ended = False

    def advance(self, event: PromptScored | Generated | Finished) -> list[Output]:
        match event:
            case Generated():
                return self._add(event)
            case PromptScored():
                return [PromptScores(self._index, event.scores)]
            case Finished():
                return self._finish(event)

    def _add(self, generated: Generated) -> list[Output]:
        self.generated_tokens += 1
        token = generated.token
        spelling, text = (None, "") if token in self._stop_tokens else self._detokenizer.step(token)
        outputs = self._text(self._stop_strings.push(Piece(token, spelling, text, generated.score)))
        if self._stop_strings.hit is not None:
            self.ended = True
            outputs.append(End(self._index, "stop", self._stop_strings.hit))
        return outputs

    def _finish(self, finished: Finished) -> list[Output]:
        self.ended = True
        held = self._stop_strings.flush()
        # A stop token has no text, so it is still held.
        stop_token = held.pop() if held and held[-1].token in self._stop_tokens else None
        return [*self._text(held), End(self._index, finished.reason, stop_token=stop_token)]

    def _text(self, pieces: list[Piece]) -> list[Output]:
        return [Text(self._index, pieces)] if pieces else []
