// Decode, pass two: merge FP32 partials, add the sinks and cast once.
//
//   outputs        [queries, heads, parts, D] float, contiguous; not read where the sum is zero
//   maxima, sums   [queries, heads, parts] float, contiguous
//   sinks          [heads] float, minus infinity for none
//   merged         [queries, heads, D] T
//   grid           (queries, heads, 1) blocks of D threads
//
// A warp takes 32 dims: eight lanes across them, and four such teams across the parts.
// No memory is shared.

#include "paged.cuh"

// entry merge_fp32partials_rows(outputs, maxima, sums, sinks) -> (merged)

const int parts = sums_shape[2], lane = threadIdx.x % 32;
const int dim = threadIdx.x / 32 * 32 + lane % 8 * 4;
const long long row = 1LL * blockIdx.x * gridDim.y + blockIdx.y, first = row * parts;
const float sink = sinks[blockIdx.y * sinks_strides[0]];

float maximum = fmaxf(sink, LOWEST);
for (int part = lane; part < parts; part += 32) maximum = fmaxf(maximum, maxima[first + part]);
UNROLL for (int step = 1; step < 32; step *= 2) {
  maximum = fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, step));
}

float total = 0, output[4] = {};
_Pragma("unroll 8") for (int part = lane / 8; part < parts; part += 4) {
  const float sum = sums[first + part], weight = __expf(maxima[first + part] - maximum);
  total += weight * sum;
  UNROLL for (int i = 0; i < 4; i++) {
    output[i] += weight * (sum == 0 ? 0.0f : outputs[(first + part) * D + dim + i]);
  }
}
UNROLL for (int step = 8; step < 32; step *= 2) {
  total += __shfl_xor_sync(ALL_LANES, total, step);
  UNROLL for (int i = 0; i < 4; i++) output[i] += __shfl_xor_sync(ALL_LANES, output[i], step);
}

total += __expf(sink - maximum);
if (lane < 8) {
  UNROLL for (int i = 0; i < 4; i++) merged[row * D + dim + i] = T(total == 0 ? 0.0f : output[i] / total);
}
