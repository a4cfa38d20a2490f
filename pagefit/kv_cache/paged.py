"""The paged KV cache of one layer: allocated once, written in place and never copied."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx

from pagefit.core.cache_spec import LatentSpec
from pagefit.core.span import PAGE_TOKENS, Indices, Span
from pagefit.core.target import Gpu
from pagefit.kernels import Kernel
from pagefit.kernels.upload import upload
from pagefit.kv_cache.quantised import Quantiser

_WRITE = Kernel("write", "write_pages", ("keys", "values", "new_keys", "new_values", "slots"))
_WRITE_QUANTISED = Kernel("write_quantised", "write_quantised_pages", _WRITE.inputs)


class Slots:
    """A step's slot mapping: `page * PAGE_TOKENS + offset` for each new token.

    The write kernel takes it as `flat`, and the portable scatter as `pages_and_offsets`.
    """

    def __init__(self, slots: Indices) -> None:
        self._slots = slots

    @cached_property
    def flat(self) -> mx.array:
        return upload(self._slots)

    @cached_property
    def pages_and_offsets(self) -> tuple[mx.array, mx.array]:
        column = self._slots[:, None]
        return mx.array(column // PAGE_TOKENS), mx.array(column % PAGE_TOKENS)


@dataclass(eq=False)
class PagedKV:
    """One layer's keys and values, each `[pages, kv_heads, page_tokens, D]` with any strides.

    Pages hold PAGE_TOKENS each, except in contiguous storage, where a sequence is one page.
    With a quantiser they are `[pages, kv_heads, page_words]` and contiguous.
    """

    keys: mx.array
    values: mx.array
    quantiser: Quantiser | None = field(default=None, kw_only=True)
    # MLX cannot see a kernel's in-place write, so every reader takes this dummy output of the last
    # write as an input, which orders it after the write.
    receipt: mx.array = field(default_factory=lambda: mx.array([0] * 8, mx.int32))

    @classmethod
    def allocate(
        cls, pages: int, kv_heads: int, head_dim: int, dtype: mx.Dtype, bits: int | None = None
    ) -> "PagedKV":
        quantiser = None if bits is None else Quantiser(bits, head_dim)
        page = (quantiser.page_words,) if quantiser else (PAGE_TOKENS, head_dim)
        shape, stored = (pages, kv_heads, *page), mx.uint32 if quantiser else dtype
        kv = cls(mx.zeros(shape, stored), mx.zeros(shape, stored), quantiser=quantiser)
        mx.eval(kv.arrays)
        return kv

    @property
    def arrays(self) -> tuple[mx.array, ...]:
        """The keys and values arrays, each with the page on axis 0."""
        return self.keys, self.values

    def with_arrays(self, arrays: Sequence[mx.array]) -> "PagedKV":
        """Wrap other storage, of any number of pages, as a cache of the same format."""
        keys, values = arrays
        return PagedKV(keys, values, quantiser=self.quantiser)

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def page_tokens(self) -> int:
        return PAGE_TOKENS if self.quantiser else self.keys.shape[2]

    @property
    def value_dim(self) -> int:
        return self.quantiser.head_dim if self.quantiser else self.values.shape[3]

    @property
    def kernel_inputs(self) -> dict[str, mx.array]:
        return {"keys": self.keys, "values": self.values, "receipt": self.receipt}

    @property
    def kernel_template(self) -> dict[str, mx.Dtype | int]:
        return {"BITS": self.quantiser.bits if self.quantiser else 0}

    def write(self, k: mx.array, v: mx.array, slots: Slots, gpu: Gpu | None) -> None:
        """Store keys and values, `[tokens, kv_heads, D]`, in their slots.

        With `gpu` None this is an MLX scatter, which avoids copying the pool only if the previous
        step has finished.
        """
        if gpu is None:
            self._scatter(k, v, *slots.pages_and_offsets)
        else:
            self.write_in_place(k, v, slots.flat, gpu)

    def write_in_place(self, k: mx.array, v: mx.array, slots: mx.array, gpu: Gpu) -> None:
        """Store keys and values with the write kernel, skipping tokens whose slot is ABSENT."""
        tokens, kv_heads, head_dim = k.shape
        pool = {"keys": self.keys, "values": self.values, "slots": slots}
        kernel, threads = (_WRITE_QUANTISED, 64) if self.quantiser else (_WRITE, 128)
        takes_all_heads = gpu == "cuda" and not self.quantiser
        (self.receipt,) = kernel(
            gpu,
            inputs={**pool, "new_keys": k, "new_values": v},
            outputs={"receipt": ((8,), mx.int32)},
            template={"T": k.dtype, "D": head_dim, **self.kernel_template},
            threadgroups=(tokens, 1 if takes_all_heads else kv_heads, 1),
            threads=threads,
        )

    def _scatter(self, k: mx.array, v: mx.array, pages: mx.array, offsets: mx.array) -> None:
        index = pages, self._heads, offsets
        if self.quantiser:
            index = pages[..., None], self._heads[:, None], self.quantiser.columns(offsets)
            k, v = self.quantiser.encode(self.quantiser.rotate(k)), self.quantiser.encode(v)
        self.keys[index] = k
        self.values[index] = v

    def gather(self, span: Span, start: int, end: int) -> tuple[mx.array, mx.array]:
        """Gather the span's keys and values at positions `start` to `end`, `[kv_heads, keys, D]`.

        Quantised pages are dequantised to float32, and their keys stay rotated.
        """
        first, offset = divmod(start - span.key_start, self.page_tokens)
        rows = slice(offset, offset + end - start)
        if self.page_tokens != PAGE_TOKENS:  # contiguous storage, which no kernel writes
            page = int(span.pages[first])
            return self.keys[page, :, rows], self.values[page, :, rows]
        last = (end - 1 - span.key_start) // PAGE_TOKENS
        index = mx.array(span.pages[first : last + 1]) + self.receipt[0], self._heads[:, None]
        k, v = self.keys[index], self.values[index]
        if self.quantiser:
            k, v = self.quantiser.decode(k), self.quantiser.decode(v)
        return k.flatten(1, 2)[:, rows], v.flatten(1, 2)[:, rows]

    @cached_property
    def _heads(self) -> mx.array:
        return mx.array(list(range(self.kv_heads)))


class LatentKV(PagedKV):
    """A cache whose keys and values are one array. A write must give the same rows as both."""

    @classmethod
    def of(cls, pages: int, spec: LatentSpec, dtype: mx.Dtype) -> "LatentKV":
        mx.eval(rows := mx.zeros((pages, spec.kv_heads, PAGE_TOKENS, spec.head_dim), dtype))
        return cls(rows, rows)

    @property
    def arrays(self) -> tuple[mx.array, ...]:
        return (self.keys,)

    def with_arrays(self, arrays: Sequence[mx.array]) -> "LatentKV":
        (rows,) = arrays
        return LatentKV(rows, rows)
