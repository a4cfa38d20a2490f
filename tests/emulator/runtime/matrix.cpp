// The SIMD-group matrix product.
//
// Apple does not document which lane holds which elements. MLX's attention kernel depends on the
// layout below, and the calibration tests run that kernel.

#include <string.h>

#include "abi.h"

namespace emulator {
namespace {

// From its lowest bit up, a lane's number spells: column 2, row 1, row 2, column 4, row 4.
constexpr int row_of(int lane) { return (lane >> 1 & 3) | (lane >> 2 & 4); }
constexpr int column_of(int lane) { return (lane << 1 & 2) | (lane >> 1 & 4); }

void multiply(const Lanes& lanes) {
  float a[8][8], b[8][8], c[8][8];
#pragma unroll
  for (int lane = 0; lane < simd_width; lane++) {
    auto* share = static_cast<MatrixOperands*>(lanes.operands[lane]);
    if (!share) fail(lanes.line, "a matrix product needs all 32 lanes and lane %d is gone", lane);
    memcpy(&a[row_of(lane)][column_of(lane)], share->a, sizeof share->a);
    memcpy(&b[row_of(lane)][column_of(lane)], share->b, sizeof share->b);
    memcpy(&c[row_of(lane)][column_of(lane)], share->c, sizeof share->c);
  }
  for (int row = 0; row < 8; row++) {
    for (int k = 0; k < 8; k++) {
      for (int column = 0; column < 8; column++) {
        c[row][column] = __builtin_fmaf(a[row][k], b[k][column], c[row][column]);
      }
    }
  }
#pragma unroll
  for (int lane = 0; lane < simd_width; lane++) {
    auto* share = static_cast<MatrixOperands*>(lanes.operands[lane]);
    memcpy(share->c, &c[row_of(lane)][column_of(lane)], sizeof share->c);
  }
}

} // namespace

void multiply_accumulate(MatrixOperands& operands, int line) {
  meet_simdgroup(multiply, &operands, line);
}

} // namespace emulator
