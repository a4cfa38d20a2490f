// What a compiled kernel may ask of the runtime. Kernels are built without system headers.
#pragma once

namespace emulator {

constexpr int simd_width = 32;

// Where a thread stands. Each field is named after the Metal attribute that it feeds.
struct Position {
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned threadgroups_per_grid[3];
  unsigned threads_per_grid[3];
  unsigned threads_per_threadgroup[3];
  unsigned simdgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned thread_index_in_threadgroup;
  unsigned threads_per_simdgroup;
};

// Suspends the thread until all live threads of its threadgroup are here.
void meet_threadgroup(int line);

// One lane's share of the 8 x 8 matrices in a * b + c. The result replaces c.
struct MatrixOperands {
  float a[2], b[2], c[2];
};
void multiply_accumulate(MatrixOperands& operands, int line);

// The storage behind a threadgroup variable. The address of `name` tells declarations apart.
void* threadgroup_variable(const char* name, unsigned long bytes);

// The gate reads this file as OpenCL, which has no function pointers and no variadic functions.
#ifndef __OPENCL_CPP_VERSION__

// The body of a SIMD-group operation. It runs once for the whole group, on the operands of
// every lane, and leaves the results in them. A lane that has returned has null operands.
struct Lanes {
  void* operands[simd_width];
  int line;
};
using Collective = void(const Lanes& lanes);

// Suspends the thread until all live lanes of its SIMD group are here and `collective` has run.
void meet_simdgroup(Collective* collective, void* operands, int line);

// Abandons the launch. `line` is in the Metal source, or 0 if unknown.
[[noreturn]] void fail(int line, const char* format, ...);

#endif

} // namespace emulator
