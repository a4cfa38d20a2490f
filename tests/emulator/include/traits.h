// <metal_type_traits> and <metal_limits>.
#pragma once

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define HALF_MAX __FLT16_MAX__
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)

namespace metal {

template <bool B>
struct bool_constant {
  static constexpr constant bool value = B;
};

template <typename T, typename U>
struct is_same : bool_constant<__is_same(T, U)> {};
template <typename T, typename U>
constexpr constant bool is_same_v = __is_same(T, U);

template <typename T>
struct is_integral : bool_constant<__is_integral(T)> {};
template <typename T>
constexpr constant bool is_integral_v = __is_integral(T);
template <typename T>
constexpr constant bool is_floating_point_v = __is_floating_point(T);

template <typename T>
using remove_cv_t = __remove_cv(T);

template <bool B, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
  using type = T;
};
template <bool B, typename T = void>
using enable_if_t = typename enable_if<B, T>::type;

template <bool B, typename T, typename F>
struct conditional {
  using type = T;
};
template <typename T, typename F>
struct conditional<false, T, F> {
  using type = F;
};
template <bool B, typename T, typename F>
using conditional_t = typename conditional<B, T, F>::type;

template <typename T>
struct numeric_limits;

#define LIMITS(T, smallest, least, greatest, infinite) \
  template <>                                          \
  struct numeric_limits<T> {                           \
    static constexpr T min() { return smallest; }      \
    static constexpr T lowest() { return least; }      \
    static constexpr T max() { return greatest; }      \
    static constexpr T infinity() { return infinite; } \
  };
LIMITS(float, FLT_MIN, -FLT_MAX, FLT_MAX, INFINITY)
LIMITS(half, 0x1p-14f, -HALF_MAX, HALF_MAX, INFINITY)
LIMITS(bfloat, FLT_MIN, -0x1.FEp127f, 0x1.FEp127f, INFINITY)
LIMITS(int, INT_MIN, INT_MIN, INT_MAX, 0)
LIMITS(uint, 0, 0, ~0u, 0)
#undef LIMITS

} // namespace metal
