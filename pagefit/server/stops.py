"""What ends a job's choices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from pagefit.server.job import Job
from pagefit.server.served_model import ServedModel


@dataclass(frozen=True)
class Stops:
    """Special tokens never reach the text, so stop strings that name them are sorted out here."""

    strings: Sequence[str] = ()
    tokens: frozenset[int] = frozenset()  # with those that a stop string names and nothing more
    mixed: Sequence[str] = ()  # the strings with a special token's name and something more
    special_names: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job, model: ServedModel) -> Self:
        strings, special = job.stop_strings, model.tokenizer.special_tokens
        tokens = job.stop_tokens | {special[stop] for stop in strings if stop in special}
        return cls(
            strings=strings,
            tokens=tokens if job.ignore_eos else tokens | model.stop_tokens,
            mixed=[s for s in strings if s not in special and any(name in s for name in special)],
            special_names=model.tokenizer.special_names,
        )
