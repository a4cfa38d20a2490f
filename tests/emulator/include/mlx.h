// The part of MLX's kernels/utils.h that attention kernels use.
#pragma once

using namespace metal;

using float16_t = half;
using bfloat16_t = bfloat;

template <typename T>
struct Limits {
  static constexpr constant T finite_max = numeric_limits<T>::max();
  static constexpr constant T finite_min = numeric_limits<T>::lowest();
  static constexpr constant T max =
      is_floating_point_v<T> ? numeric_limits<T>::infinity() : numeric_limits<T>::max();
  static constexpr constant T min =
      is_floating_point_v<T> ? -numeric_limits<T>::infinity() : numeric_limits<T>::lowest();
};

#ifdef __OPENCL_CPP_VERSION__
// MLX steps pointers by its Int<N>. In OpenCL, clang overlooks the built-in operator for that.
template <typename T, typename Step, typename = enable_if_t<__is_class(Step)>>
void operator+=(T*& pointer, Step step);
#endif
