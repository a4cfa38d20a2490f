"""Spans that take one route together, and the table in which kernels read them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import mlx.core as mx
import numpy as np

from pagefit.attention import policy
from pagefit.attention.plan import Span

_RECORD_INTS = 8


class Batch:
    """The queries of `spans` are packed in that order, as `[queries, heads, D]`."""

    def __init__(
        self, spans: Sequence[Span], heads: int, kv_heads: int, splits: int | None = None
    ) -> None:
        if splits is not None and (type(splits) is not int or splits < 1):
            raise ValueError(f"splits must be a positive whole number, not {splits!r}.")
        self.spans = spans
        self.forced = splits is not None
        self.query_count = sum(span.query_count for span in spans)
        self.most_queries = max(span.query_count for span in spans)
        self.split_keys = policy.split_keys(spans, heads, kv_heads, splits)
        sizes = zip(spans, self.split_keys, strict=True)
        self.splits = max(1, *(-(-span.key_count // size) for span, size in sizes))

    def rows(self) -> Iterator[tuple[Span, slice]]:
        first = 0
        for span in self.spans:
            yield span, slice(first, first + span.query_count)
            first += span.query_count

    @cached_property
    def table(self) -> mx.array:
        """One `Span` record of the kernels per span, followed by every span's pages."""
        records = []
        pages_at = _RECORD_INTS * len(self.spans)
        for (span, rows), split_keys in zip(self.rows(), self.split_keys, strict=True):
            records += [rows.start, span.query_count, span.query_position]
            records += [span.key_start, span.key_end, pages_at, split_keys, 0]
            pages_at += len(span.pages)
        parts = [np.array(records, np.int32), *(span.pages for span in self.spans)]
        return mx.array(np.concatenate(parts))
