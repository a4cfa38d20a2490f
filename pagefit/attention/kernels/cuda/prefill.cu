// Fused prefill: an online softmax over tiles of keys, on tensor cores. Ampere and later.
//
//   queries        [queries, heads, D] T, any strides
//   keys, values   [pages, kv_heads, page_tokens, D] T, any strides; if BITS, quantised pages
//   receipt        never read: it orders this kernel after the write of the pages
//   sinks          [heads] float, minus infinity for none; read only if FINAL
//   outputs        [queries, heads, splits, D] O: attention if FINAL, or else FP32 partials
//   maxima, sums   [queries, heads, splits] float, written unless FINAL
//   grid           (kv_heads * row tiles, splits, spans) blocks of 2 * ROWS threads
//
// A block takes ROWS rows that share a KV head, and each warp 16 of them. With g = lane / 4 and
// t = lane % 4, a lane holds rows g and g + 8, at keys and at dims 8j + 2t and 8j + 2t + 1.
//
// Shared memory holds the queries, and two buffers that each take a tile of keys and its values.
// One fills while the other is used. The loop's one barrier says both that a buffer is full and
// that every warp has finished with the other.

#include "paged.cuh"
#include "mma.cuh"
#include "quantised.cuh"
#include "tiles.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
// Weights are 2 ** LIFT too large, which keeps small ones out of f16's subnormal range.
constexpr float LIFT = 14;

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A lane's two rows: element i of a row is at key or dim column(i).
template <int D, int KEYS>
struct Rows {
  float scores[KEYS / 8][4] = {}, output[D / 8][4] = {};
  float maximum[2] = {LOWEST, LOWEST}, sum[2] = {};

  static DEVICE int in_block(int row) { return threadIdx.x / 32 * 16 + 8 * row + threadIdx.x % 32 / 4; }
  static DEVICE int column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  DEVICE float& score(int row, int i) { return scores[i / 2][2 * row + i % 2]; }
  DEVICE float& out(int row, int i) { return output[i / 2][2 * row + i % 2]; }

  // Turns scores into weights, and scales what came before to the new maxima.
  DEVICE void soften() {
    float raised[2];
    UNROLL for (int row = 0; row < 2; row++) {
      raised[row] = maximum[row];
      UNROLL for (int i = 0; i < KEYS / 4; i++) raised[row] = fmaxf(raised[row], score(row, i));
      raised[row] = fmaxf(raised[row], __shfl_xor_sync(ALL_LANES, raised[row], 1));
      raised[row] = fmaxf(raised[row], __shfl_xor_sync(ALL_LANES, raised[row], 2));
    }
    // Far into a sequence a tile seldom holds a new maximum.
    if (__any_sync(ALL_LANES, raised[0] > maximum[0] || raised[1] > maximum[1])) {
      UNROLL for (int row = 0; row < 2; row++) {
        const float decay = fast_exp2((maximum[row] - raised[row]) * LOG2_E);
        maximum[row] = raised[row];
        sum[row] *= decay;
        UNROLL for (int i = 0; i < D / 4; i++) out(row, i) *= decay;
      }
    }
    UNROLL for (int row = 0; row < 2; row++) {
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        score(row, i) = fast_exp2(fmaf(score(row, i) - raised[row], LOG2_E, LIFT));
        sum[row] += score(row, i);
      }
    }
  }
};

// entry prefill_fused(queries, keys, values, receipt, table, settings, mask, sinks) -> (outputs, maxima, sums)

using Loader = typename Format<T, D, BITS>::Loader;
using Multiply = Products<T, D, ROWS, KEYS, HOPPER>;
constexpr int THREADS = 2 * ROWS, RUNS = KEYS / PAGE_TOKENS;
extern __shared__ __align__(1024) uint4 shared[];
T* const query_tile = reinterpret_cast<T*>(shared);
const auto key_tile = [&](int turn) { return query_tile + (ROWS + turn * 2 * KEYS) * D; };
const auto value_tile = [&](int turn) { return key_tile(turn) + KEYS * D; };

Share share(table, queries_shape[1], keys_shape[1], BITS ? PAGE_TOKENS : keys_shape[2], ROWS);
if (!share.has(0)) return;
const Scoring<M, MASKED> scoring(settings, mask, mask_strides, blockIdx.z, Loader::GAIN);
const int first_query = share.span.query_position + share.query(0);
const int last_query = share.span.query_position + min(share.query(ROWS - 1), share.span.query_count - 1);
share.begin += max(first_query - scoring.behind - share.begin, 0) / PAGE_TOKENS * PAGE_TOKENS;
share.end = min(share.end, last_query + scoring.ahead + 1);

const Loader key_pages(keys, keys_strides, share.kv_head), value_pages(values, values_strides, share.kv_head);
const bool wide = key_pages.wide() && value_pages.wide();
// For copying in, a thread takes eight dims of every DOWN-th row. Only rows that are a multiple of
// eight apart are permuted alike, and so lie a fixed step apart in a tile.
constexpr int DOWN = THREADS / (D / 8), APART = DOWN < 8 ? 8 : DOWN;
const int own_row = threadIdx.x / (D / 8), own_dim = threadIdx.x % (D / 8) * 8;
int next_pages[RUNS], next_counts[RUNS];
const auto look_up = [&](int position) {
  UNROLL for (int i = 0; i < RUNS; i++) next_pages[i] = share.page(position + i * PAGE_TOKENS);
};
const auto stage = [&](int position, int turn) {
  UNROLL for (int i = 0; i < RUNS; i++) {
    const Run run = share.run(position + i * PAGE_TOKENS, next_pages[i]);
    UNROLL for (int top = 0; top < APART; top += DOWN) {
      const int row = top + own_row, at = tile_offset<KEYS>(i * PAGE_TOKENS + row, own_dim);
      key_pages.template stage<PAGE_TOKENS / APART, APART, APART * 64>(key_tile(turn) + at, run, row, own_dim, wide);
      value_pages.template stage<PAGE_TOKENS / APART, APART, APART * 64>(value_tile(turn) + at, run, row, own_dim, wide);
    }
    next_counts[i] = run.count;
  }
  look_up(position + KEYS);
};
look_up(share.begin);
stage(share.begin, 0);

// The queries are read as pages too: a page for each query, with a slot for each head.
const long long query_strides[4] = {queries_strides[0], 0, queries_strides[1], queries_strides[2]};
const Pages<T> query_pages(queries, query_strides, 0);
for (int row = own_row; row < ROWS; row += DOWN) {
  const Run one = {share.span.query_row + share.query(row), share.head(row), share.has(row)};
  Loader::stage_query(query_tile + tile_offset<ROWS>(row, own_dim), query_pages, one, own_dim);
}

Rows<D, KEYS> rows;
for (int position = share.begin, turn = 0; position < share.end; position += KEYS, turn ^= 1) {
  int counts[RUNS];
  UNROLL for (int i = 0; i < RUNS; i++) counts[i] = next_counts[i];
  await_copies();
  Multiply::publish_tiles();
  __syncthreads();

  Multiply::start_scores(rows.scores, query_tile, key_tile(turn));
  stage(position + KEYS, turn ^ 1);
  Multiply::finish_scores(rows.scores);

  const bool all_seen = !MASKED && min(counts[0], counts[RUNS - 1]) >= PAGE_TOKENS &&
                        last_query - position <= scoring.behind &&
                        position + KEYS - 1 - first_query <= scoring.ahead;
  if (all_seen && scoring.softcap == 0) {
    UNROLL for (int i = 0; i < KEYS / 2; i++) rows.score(i % 2, i / 2) *= scoring.scale;
  } else {
    UNROLL for (int row = 0; row < 2; row++) {
      const int own = rows.in_block(row), head = share.head(own), query = share.query(own);
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        const int key = rows.column(i);
        const bool real = share.has(own) && key % PAGE_TOKENS < counts[i / (PAGE_TOKENS / 4)];
        float& score = rows.score(row, i);
        score = real ? scoring.score(score, share.span, head, query, position + key) : HIDDEN;
      }
    }
  }
  rows.soften();
  Multiply::add_values(rows.output, rows.scores, value_tile(turn));
}
await_copies();

struct alignas(2 * sizeof(O)) Pair {
  O low, high;
};
UNROLL for (int row = 0; row < 2; row++) {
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
