"""Keys and values in pages: allocated once, written in place and never copied."""

from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx

from pagefit.attention.kernels import Kernel
from pagefit.attention.plan import PAGE_TOKENS, Indices, Span
from pagefit.attention.policy import Gpu

_WRITE = Kernel("write", "write_pages", ("keys", "values", "new_keys", "new_values", "slots"))


class Slots:
    """Where a step's new keys and values go, in the form that each way of writing needs."""

    def __init__(self, slots: Indices) -> None:
        self._slots = slots

    @cached_property
    def flat(self) -> mx.array:
        return mx.array(self._slots)

    @cached_property
    def pages_and_offsets(self) -> tuple[mx.array, mx.array]:
        column = self._slots[:, None]
        return mx.array(column // PAGE_TOKENS), mx.array(column % PAGE_TOKENS)


@dataclass(eq=False)
class PagedKV:
    """One layer's keys and values, each `[pages, kv_heads, page_tokens, D]` with any strides.

    Pages hold PAGE_TOKENS each, except in contiguous storage, where a sequence is one page.
    """

    keys: mx.array
    values: mx.array
    # MLX does not know of a kernel's write, so every reader takes the writer's output as input.
    receipt: mx.array = field(default_factory=lambda: mx.array([0] * 8, mx.int32))

    @classmethod
    def allocate(cls, pages: int, kv_heads: int, head_dim: int, dtype: mx.Dtype) -> "PagedKV":
        shape = (pages, kv_heads, PAGE_TOKENS, head_dim)
        kv = cls(mx.zeros(shape, dtype), mx.zeros(shape, dtype))
        mx.eval(kv.keys, kv.values)
        return kv

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def page_tokens(self) -> int:
        return self.keys.shape[2]

    @property
    def kernel_inputs(self) -> dict[str, mx.array]:
        return {"keys": self.keys, "values": self.values, "receipt": self.receipt}

    def write(self, k: mx.array, v: mx.array, slots: Slots, gpu: Gpu | None) -> None:
        """Store `[tokens, kv_heads, D]` keys and values.

        Without a kernel this is a scatter, which stays in place only if the step before it has
        finished.
        """
        if gpu is None:
            pages, offsets = slots.pages_and_offsets
            self.keys[pages, self._heads, offsets] = k
            self.values[pages, self._heads, offsets] = v
            return
        tokens, kv_heads, head_dim = k.shape
        pool = {"keys": self.keys, "values": self.values, "slots": slots.flat}
        (self.receipt,) = _WRITE(
            gpu,
            inputs={**pool, "new_keys": k, "new_values": v},
            outputs={"receipt": ((8,), mx.int32)},
            template={"T": self.keys.dtype, "D": head_dim},
            threadgroups=(tokens, kv_heads, 1),
            threads=128,
        )

    def gather(self, span: Span, start: int, end: int) -> tuple[mx.array, mx.array]:
        """The span's keys and values at positions start to end, as `[kv_heads, keys, D]`."""
        first, offset = divmod(start - span.key_start, self.page_tokens)
        rows = slice(offset, offset + end - start)
        if self.page_tokens != PAGE_TOKENS:  # contiguous storage, which no kernel writes
            page = int(span.pages[first])
            return self.keys[page, :, rows], self.values[page, :, rows]
        last = (end - 1 - span.key_start) // PAGE_TOKENS
        index = mx.array(span.pages[first : last + 1]) + self.receipt[0], self._heads[:, None]
        return self.keys[index].flatten(1, 2)[:, rows], self.values[index].flatten(1, 2)[:, rows]

    @cached_property
    def _heads(self) -> mx.array:
        return mx.array(list(range(self.kv_heads)))
