// Metal's vectors. clang's own vector types have neither their constructors nor their casts.
#pragma once

namespace emulator {

template <typename T, int N>
struct Components {
  T at[N];
};

#define NAMED_COMPONENTS(N, stored, ...) \
  template <typename T>                  \
  struct Components<T, N> {              \
    union {                              \
      T at[stored];                      \
      struct {                           \
        T __VA_ARGS__;                   \
      };                                 \
    };                                   \
  };
NAMED_COMPONENTS(2, 2, x, y)
NAMED_COMPONENTS(3, 4, x, y, z)
NAMED_COMPONENTS(4, 4, x, y, z, w)
#undef NAMED_COMPONENTS

} // namespace emulator

namespace metal {

template <typename T, int N>
struct vec : emulator::Components<T, N> {
  vec() = default;

  template <typename U, typename = enable_if_t<__is_arithmetic(U)>>
  constexpr vec(U all) : emulator::Components<T, N>{} {
    for (int i = 0; i < N; i++) this->at[i] = T(all);
  }

  template <typename... U, typename = enable_if_t<(N > 1 && sizeof...(U) == N)>>
  constexpr vec(U... each) : emulator::Components<T, N>{{T(each)...}} {}

  // As in Metal, a vector changes its element type only when told to.
  template <typename U, typename = enable_if_t<!is_same_v<T, U>>>
  constexpr explicit vec(vec<U, N> other) : emulator::Components<T, N>{} {
    for (int i = 0; i < N; i++) this->at[i] = T(other[i]);
  }

  constexpr thread T& operator[](int i) { return this->at[i]; }
  constexpr const thread T& operator[](int i) const { return this->at[i]; }

#ifdef __OPENCL_CPP_VERSION__
  // In OpenCL, members serve every address space but this one unless they are declared for it.
  vec(const thread vec&) = default;
  thread vec& operator=(const thread vec&) = default;
  vec(constant vec&);
  thread vec& operator=(constant vec&);
  T operator[](int) constant;
#endif

#define ELEMENTWISE(op, Result)                               \
  friend constexpr vec<Result, N> operator op(vec a, vec b) { \
    vec<Result, N> result(0);                                 \
    for (int i = 0; i < N; i++) result[i] = a[i] op b[i];     \
    return result;                                            \
  }
#define ARITHMETIC(op) \
  ELEMENTWISE(op, T)   \
  constexpr void operator op##=(vec other) { *this = *this op other; }
  ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
  ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
  ELEMENTWISE(==, bool) ELEMENTWISE(!=, bool) ELEMENTWISE(&&, bool) ELEMENTWISE(||, bool)
  ELEMENTWISE(<, bool) ELEMENTWISE(<=, bool) ELEMENTWISE(>, bool) ELEMENTWISE(>=, bool)
#undef ARITHMETIC
#undef ELEMENTWISE

  friend constexpr vec operator-(vec a) { return a * vec(-1); }
};

} // namespace metal

#define VECTORS_OF(T, name)         \
  using name##2 = metal::vec<T, 2>; \
  using name##3 = metal::vec<T, 3>; \
  using name##4 = metal::vec<T, 4>;
VECTORS_OF(bool, bool) VECTORS_OF(char, char) VECTORS_OF(uchar, uchar)
VECTORS_OF(short, short) VECTORS_OF(ushort, ushort) VECTORS_OF(int, int) VECTORS_OF(uint, uint)
VECTORS_OF(long, long) VECTORS_OF(ulong, ulong)
VECTORS_OF(half, half) VECTORS_OF(bfloat, bfloat) VECTORS_OF(float, float)
#undef VECTORS_OF
