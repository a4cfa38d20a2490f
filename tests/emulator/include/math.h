// <metal_math> and its neighbours. To add a function, add a line to one of the lists.
//
// There is one overload per type, as in Metal, so `min(an_int, a_uint)` is ambiguous here too.
#pragma once

#define M_LOG2E_F 1.44269504088896340736f
#define M_LN2_F 0.69314718055994530942f
#define M_PI_F 3.14159265358979323846f

#define ON_VECTORS(T, Result, name, parameters, arguments)  \
  template <int N>                                          \
  constexpr vec<Result, N> name parameters {                \
    vec<Result, N> result(0);                               \
    for (int i = 0; i < N; i++) result[i] = name arguments; \
    return result;                                          \
  }
// N is deduced from x alone, so that the other arguments may be scalars.
#define LIKE_X(T) conditional_t<true, vec<T, N>, void>

// Each of these defines `name` on the scalar type T and on vectors of T.
#define UNARY(T, Result, name, value)               \
  inline Result name(T x) { return Result(value); } \
  ON_VECTORS(T, Result, name, (vec<T, N> x), (x[i]))
#define BINARY(T, name, value)                    \
  constexpr T name(T x, T y) { return T(value); } \
  ON_VECTORS(T, T, name, (vec<T, N> x, LIKE_X(T) y), (x[i], y[i]))
#define TERNARY(T, name, value)                        \
  constexpr T name(T x, T y, T z) { return T(value); } \
  ON_VECTORS(T, T, name, (vec<T, N> x, LIKE_X(T) y, LIKE_X(T) z), (x[i], y[i], z[i]))

#define FLOAT_FUNCTIONS(T)                   \
  UNARY(T, T, abs, __builtin_fabsf(x))       \
  UNARY(T, T, fabs, __builtin_fabsf(x))      \
  UNARY(T, T, ceil, __builtin_ceilf(x))      \
  UNARY(T, T, floor, __builtin_floorf(x))    \
  UNARY(T, T, rint, __builtin_rintf(x))      \
  UNARY(T, T, exp, __builtin_expf(x))        \
  UNARY(T, T, exp2, __builtin_exp2f(x))      \
  UNARY(T, T, log, __builtin_logf(x))        \
  UNARY(T, T, log2, __builtin_log2f(x))      \
  UNARY(T, T, sqrt, __builtin_sqrtf(x))      \
  UNARY(T, T, rsqrt, 1 / __builtin_sqrtf(x)) \
  UNARY(T, T, sin, __builtin_sinf(x))        \
  UNARY(T, T, cos, __builtin_cosf(x))        \
  UNARY(T, T, tanh, __builtin_tanhf(x))      \
  BINARY(T, divide, x / y)                   \
  BINARY(T, pow, __builtin_powf(x, y))       \
  BINARY(T, max, __builtin_fmaxf(x, y))      \
  BINARY(T, min, __builtin_fminf(x, y))      \
  BINARY(T, fmax, __builtin_fmaxf(x, y))     \
  BINARY(T, fmin, __builtin_fminf(x, y))     \
  TERNARY(T, fma, __builtin_fmaf(x, y, z))   \
  TERNARY(T, clamp, min(max(x, y), z))

#define FLOAT_TESTS(T)                             \
  UNARY(T, bool, isnan, __builtin_isnan(float(x))) \
  UNARY(T, bool, isinf, __builtin_isinf(float(x))) \
  UNARY(T, bool, isfinite, __builtin_isfinite(float(x)))

#define INTEGER_FUNCTIONS(T)       \
  UNARY(T, T, abs, x < 0 ? -x : x) \
  BINARY(T, max, x < y ? y : x)    \
  BINARY(T, min, y < x ? y : x)    \
  TERNARY(T, clamp, min(max(x, y), z))

#define SELECT(T)                                            \
  constexpr T select(T x, T y, bool z) { return z ? y : x; } \
  ON_VECTORS(T, T, select, (vec<T, N> x, LIKE_X(T) y, LIKE_X(bool) z), (x[i], y[i], z[i]))

#define FOR_FLOATS(define) define(float) define(half) define(bfloat)
#define FOR_INTEGERS(define) \
  define(short) define(ushort) define(int) define(uint) define(long) define(ulong)

namespace metal {

FOR_FLOATS(FLOAT_FUNCTIONS)
FOR_FLOATS(FLOAT_TESTS)
FOR_FLOATS(SELECT)
FOR_INTEGERS(INTEGER_FUNCTIONS)
FOR_INTEGERS(SELECT)

// Both get the C library's accuracy. Apple's fast functions are a few ulps worse.
namespace fast {
FOR_FLOATS(FLOAT_FUNCTIONS)
}
namespace precise {
FOR_FLOATS(FLOAT_FUNCTIONS)
}

template <typename T, int N>
T dot(vec<T, N> x, vec<T, N> y) {
  T sum = 0;
  for (int i = 0; i < N; i++) sum += x[i] * y[i];
  return sum;
}

template <int N>
bool any(vec<bool, N> x) {
  for (int i = 0; i < N; i++) {
    if (x[i]) return true;
  }
  return false;
}

template <int N>
bool all(vec<bool, N> x) {
  return !any(x == false);
}

} // namespace metal

#undef ON_VECTORS
#undef LIKE_X
#undef UNARY
#undef BINARY
#undef TERNARY
#undef FLOAT_FUNCTIONS
#undef FLOAT_TESTS
#undef INTEGER_FUNCTIONS
#undef SELECT
#undef FOR_FLOATS
#undef FOR_INTEGERS
