// Fused prefill: an online softmax over tiles of keys, on tensor cores. Ampere and later.
//
//   queries        [queries, heads, D] T, any strides
//   keys, values   [pages, kv_heads, page_tokens, D] T, any strides
//   receipt        never read: it orders this kernel after the write of the pages
//   sinks          [heads] float, minus infinity for none; read only if FINAL
//   outputs        [queries, heads, splits, D] O: attention if FINAL, or else FP32 partials
//   maxima, sums   [queries, heads, splits] float, written unless FINAL
//   grid           (kv_heads * row tiles, splits, spans) blocks of four warps
//
// A block takes ROWS rows that share a KV head, and each warp a quarter of them, in strips of 16.
// With g = lane / 4 and t = lane % 4, a lane holds rows g and g + 8 of each strip, at keys and at
// dims 8j + 2t and 8j + 2t + 1.
//
// Shared memory holds the queries, a tile of keys and a tile of values. The values arrive while
// the keys are multiplied, and the next keys while the values are. Each of a tile's two barriers
// says that one buffer is filled and that the other has been read.

#include "paged.cuh"
#include "mma.cuh"

constexpr int THREADS = 128, RUN_KEYS = 32;
constexpr float LOG2_E = 1.4426950408889634f;
// Weights are 2 ** LIFT too large, which keeps small ones out of f16's subnormal range.
constexpr float LIFT = 14;

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One warp's rows. Row 2 * strip + half is row 16 * strip + 8 * half + g of the warp.
template <typename T, int D, int STRIPS, int KEYS, int STRIDE>
struct Rows {
  float scores[STRIPS][KEYS / 8][4];
  float output[STRIPS][D / 8][4] = {};
  float maximum[2 * STRIPS], sum[2 * STRIPS] = {};

  DEVICE Rows() {
    UNROLL for (int row = 0; row < 2 * STRIPS; row++) maximum[row] = LOWEST;
  }

  static DEVICE int in_block(int row) { return threadIdx.x / 32 * 16 * STRIPS + 8 * row + threadIdx.x % 32 / 4; }
  static DEVICE int column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  DEVICE float& score(int row, int i) { return scores[row / 2][i / 2][row % 2 * 2 + i % 2]; }
  DEVICE float& out(int row, int i) { return output[row / 2][i / 2][row % 2 * 2 + i % 2]; }

  DEVICE void multiply_keys(const T* queries, const T* keys) {
    const int lane = threadIdx.x % 32;
    queries += (threadIdx.x / 32 * 16 * STRIPS + lane % 16) * STRIDE + lane / 16 * 8;
    keys += (lane % 8 + lane / 16 * 8) * STRIDE + lane / 8 % 2 * 8;
    UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
      UNROLL for (int i = 0; i < KEYS / 4; i++) score(row, i) = 0;
    }
    UNROLL for (int dim = 0; dim < D; dim += 16) {
      uint4 q[STRIPS];
      UNROLL for (int s = 0; s < STRIPS; s++) q[s] = load_matrices<false>(queries + 16 * s * STRIDE + dim);
      UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
        const uint4 k = load_matrices<false>(keys + 8 * j * STRIDE + dim);
        UNROLL for (int s = 0; s < STRIPS; s++) {
          Mma<T>::add(scores[s][j], q[s], k.x, k.y);
          Mma<T>::add(scores[s][j + 1], q[s], k.z, k.w);
        }
      }
    }
  }

  // Turns scores into weights, and scales what came before to the new maxima.
  DEVICE void soften() {
    UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
      float raised = maximum[row];
      UNROLL for (int i = 0; i < KEYS / 4; i++) raised = fmaxf(raised, score(row, i));
      raised = fmaxf(raised, __shfl_xor_sync(ALL_LANES, raised, 1));
      raised = fmaxf(raised, __shfl_xor_sync(ALL_LANES, raised, 2));
      // Far into a sequence a tile seldom holds a new maximum.
      if (__any_sync(ALL_LANES, raised > maximum[row])) {
        const float decay = fast_exp2((maximum[row] - raised) * LOG2_E);
        maximum[row] = raised;
        sum[row] *= decay;
        UNROLL for (int i = 0; i < D / 4; i++) out(row, i) *= decay;
      }
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        score(row, i) = fast_exp2(fmaf(score(row, i) - raised, LOG2_E, LIFT));
        sum[row] += score(row, i);
      }
    }
  }

  DEVICE void add_values(const T* values) {
    values += threadIdx.x % 16 * STRIDE + threadIdx.x % 32 / 16 * 8;
    UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
      uint4 weights[STRIPS];
      UNROLL for (int s = 0; s < STRIPS; s++) {
        const float *low = scores[s][j], *high = scores[s][j + 1];
        weights[s] = {Mma<T>::pack(low[0], low[1]), Mma<T>::pack(low[2], low[3]),
                      Mma<T>::pack(high[0], high[1]), Mma<T>::pack(high[2], high[3])};
      }
      UNROLL for (int d = 0; d < D / 8; d += 2) {
        const uint4 v = load_matrices<true>(values + 8 * j * STRIDE + 8 * d);
        UNROLL for (int s = 0; s < STRIPS; s++) {
          Mma<T>::add(output[s][d], weights[s], v.x, v.y);
          Mma<T>::add(output[s][d + 1], weights[s], v.z, v.w);
        }
      }
    }
  }
};

// entry prefill_fused(queries, keys, values, receipt, table, settings, mask, sinks) -> (outputs, maxima, sums)

static_assert(KEYS == 2 * RUN_KEYS);
constexpr int STRIDE = D + PADDING, STRIPS = ROWS / 64;
extern __shared__ uint4 shared[];
T* const query_tile = reinterpret_cast<T*>(shared);
T* const key_tile = query_tile + ROWS * STRIDE;
T* const value_tile = key_tile + KEYS * STRIDE;

Share share(table, queries_shape[1], keys_shape[1], keys_shape[2], ROWS);
if (!share.has(0)) return;
const Scoring<M, MASKED> scoring(settings, mask, mask_strides, blockIdx.z);
const int first_query = share.span.query_position + share.query(0);
const int last_query = share.span.query_position + min(share.query(ROWS - 1), share.span.query_count - 1);
share.begin += max(first_query - scoring.behind - share.begin, 0) / RUN_KEYS * RUN_KEYS;
share.end = min(share.end, last_query + scoring.ahead + 1);

const Pages<T> key_pages(keys, keys_strides, share.kv_head), value_pages(values, values_strides, share.kv_head);
const bool wide = key_pages.wide() && value_pages.wide();
const auto stage = [&](const Pages<T>& pages, T* tile, const Run (&runs)[2]) {
  UNROLL for (int i = 0; i < 2; i++) {
    pages.template stage<RUN_KEYS, D, STRIDE, THREADS>(tile + i * RUN_KEYS * STRIDE, runs[i], wide);
  }
};
Run runs[2] = {share.run(share.begin), share.run(share.begin + RUN_KEYS)};
stage(key_pages, key_tile, runs);

// The queries are read as pages too: a page for each query, with a slot for each head.
const long long query_strides[4] = {queries_strides[0], 0, queries_strides[1], queries_strides[2]};
const Pages<T> query_pages(queries, query_strides, 0);
for (int i = threadIdx.x; i < ROWS * D / 8; i += THREADS) {
  const int row = i / (D / 8), dim = i % (D / 8) * 8;
  const Run one = {share.span.query_row + share.query(row), share.head(row), share.has(row)};
  T* target = query_tile + row * STRIDE + dim;
  if (query_pages.wide()) {
    copy_async(target, one.count ? query_pages.address(one, 0) + dim : queries, one.count);
  } else {
    for (int j = 0; j < 8; j++) target[j] = T(query_pages.element(one, 0, dim + j));
  }
}

Rows<T, D, STRIPS, KEYS, STRIDE> rows;
for (int position = share.begin; position < share.end; position += KEYS) {
  await_copies();
  __syncthreads();
  stage(value_pages, value_tile, runs);
  const int counts[2] = {runs[0].count, runs[1].count};
  UNROLL for (int i = 0; i < 2; i++) runs[i] = share.run(position + KEYS + i * RUN_KEYS);
  rows.multiply_keys(query_tile, key_tile);

  await_copies();
  __syncthreads();
  stage(key_pages, key_tile, runs);

  const bool all_seen = !MASKED && min(counts[0], counts[1]) >= RUN_KEYS &&
                        last_query - position <= scoring.behind &&
                        position + KEYS - 1 - first_query <= scoring.ahead;
  if (all_seen && scoring.softcap == 0) {
    UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
      UNROLL for (int i = 0; i < KEYS / 4; i++) rows.score(row, i) *= scoring.scale;
    }
  } else {
    UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
      const int own = rows.in_block(row), head = share.head(own), query = share.query(own);
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        const int key = rows.column(i);
        const bool real = share.has(own) && key % RUN_KEYS < counts[i / (RUN_KEYS / 4)];
        float& score = rows.score(row, i);
        score = real ? scoring.score(score, share.span, head, query, position + key) : HIDDEN;
      }
    }
  }
  rows.soften();
  rows.add_values(value_tile);
}
await_copies();

struct alignas(2 * sizeof(O)) Pair {
  O low, high;
};
UNROLL for (int row = 0; row < 2 * STRIPS; row++) {
  float sum = rows.sum[row];
  sum += __shfl_xor_sync(ALL_LANES, sum, 1);
  sum += __shfl_xor_sync(ALL_LANES, sum, 2);
  const int own = rows.in_block(row);
  if (!share.has(own)) continue;
  const long long at = share.partial(own);
  float factor = exp2f(-LIFT);
  sum *= factor;
  if constexpr (FINAL) {
    const float sink = sinks[share.head(own) * sinks_strides[0]];
    factor = sum == 0 ? 0 : factor / (sum + __expf(sink - rows.maximum[row]));
  } else if (threadIdx.x % 4 == 0) {
    maxima[at] = rows.maximum[row];
    sums[at] = sum;
  }
  UNROLL for (int i = 0; i < D / 4; i += 2) {
    reinterpret_cast<Pair&>(outputs[at * D + rows.column(i)]) = {O(rows.out(row, i) * factor), O(rows.out(row, i + 1) * factor)};
  }
}
