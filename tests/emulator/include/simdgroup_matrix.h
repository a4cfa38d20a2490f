// <metal_simdgroup_matrix>: an 8 x 8 matrix spread over 32 lanes, two neighbours in a row each.
// runtime/matrix.cpp says which lane holds what.
#pragma once

namespace metal {

template <typename T, int Columns, int Rows = Columns>
class simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "Metal has only 8 x 8 matrices");

  // Not a vec<T, 2>, because Metal's is not: index it, or reinterpret_cast it as MLX does.
  struct Elements {
    T at[2];
    thread T& operator[](int i) { return at[i]; }
    T operator[](int i) const { return at[i]; }
  } elements;

 public:
  thread Elements& thread_elements() { return elements; }
  const thread Elements& thread_elements() const { return elements; }
};

using simdgroup_float8x8 = simdgroup_matrix<float, 8>;
using simdgroup_half8x8 = simdgroup_matrix<half, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8>;

template <typename T, int Columns, int Rows = Columns>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, Columns, Rows> matrix;
  matrix.thread_elements()[0] = matrix.thread_elements()[1] = value;
  return matrix;
}

template <typename D, typename A, typename B, typename C>
void simdgroup_multiply_accumulate(
    thread simdgroup_matrix<D, 8>& d,
    simdgroup_matrix<A, 8> a,
    simdgroup_matrix<B, 8> b,
    simdgroup_matrix<C, 8> c,
    CALLER_LINE) {
  emulator::MatrixOperands mine = {
      {float(a.thread_elements()[0]), float(a.thread_elements()[1])},
      {float(b.thread_elements()[0]), float(b.thread_elements()[1])},
      {float(c.thread_elements()[0]), float(c.thread_elements()[1])}};
  emulator::multiply_accumulate(mine, line);
  d.thread_elements()[0] = D(mine.c[0]);
  d.thread_elements()[1] = D(mine.c[1]);
}

} // namespace metal
