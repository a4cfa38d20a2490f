// Write new keys and values into their pages, in place.
//
//   keys, values           [pages, kv_heads, page_tokens, D] T, contiguous
//   new_keys, new_values   [tokens, kv_heads, D] T, any strides
//   slots                  [tokens] int: page * page_tokens + offset, or negative for none
//   receipt                [8] int, zeros
//   grid                   (tokens, 1, 1) blocks
//
// A block copies all heads of one token, with no shared memory and no barrier. MLX sees the pages as
// read-only inputs, so a reader is ordered after this write only if it takes the receipt.

#include "common.cuh"

// Copies a token's heads to rows that are `target_stride` apart: 16 bytes at a time if the layout
// allows it, and otherwise an element at a time.
template <int D, typename T, typename Strides>
DEVICE void copy_heads(const T* source, const Strides& strides, int heads, T* target, long long target_stride) {
  constexpr int WIDE = 16 / sizeof(T);
  const bool is_aligned = reinterpret_cast<unsigned long long>(source) % 16 == 0 &&
                          reinterpret_cast<unsigned long long>(target) % 16 == 0;
  const bool is_wide = is_aligned && D % WIDE == 0 && strides[1] % WIDE == 0 && strides[2] == 1;
  const int step = is_wide ? WIDE : 1;
  for (int at = threadIdx.x * step; at < heads * D; at += blockDim.x * step) {
    const int head = at / D, dim = at % D;
    const T* from = source + head * strides[1] + dim * strides[2];
    T* to = target + head * target_stride + dim;
    if (is_wide) {
      *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
    } else {
      *to = *from;
    }
  }
}

// entry write_pages(keys, values, new_keys, new_values, slots) -> (receipt)

const int token = blockIdx.x, heads = keys_shape[1], page_tokens = keys_shape[2];
if (token == 0 && threadIdx.x < 8) receipt[threadIdx.x] = 0;
if (slots[token] < 0) return;

const long long page = slots[token] / page_tokens, head_stride = 1LL * page_tokens * D;
const long long row = page * heads * page_tokens + slots[token] % page_tokens;
const T* key = new_keys + token * new_keys_strides[0];
const T* value = new_values + token * new_values_strides[0];
copy_heads<D>(key, new_keys_strides, heads, const_cast<T*>(keys) + row * D, head_stride);
copy_heads<D>(value, new_values_strides, heads, const_cast<T*>(values) + row * D, head_stride);
