// Barriers and <metal_simdgroup>. Each takes its caller's line, which is how the scheduler
// tells whether all threads have reached the same one.
#pragma once

#define CALLER_LINE int line = __builtin_LINE()

namespace emulator {

#ifdef __OPENCL_CPP_VERSION__

// The gate needs only the types, and OpenCL has no function pointers.
void wait_for_lanes(int line);
template <typename T>
T shuffle(T value, int source, bool relative, int line);
template <typename Operation, typename T>
T reduce(T value, int line);

#else

inline void wait_for_lanes(int line) {
  meet_simdgroup([](const Lanes&) {}, nullptr, line);
}

// Reads `value` from the lane numbered `source`, or from `own lane ^ source` if relative.
template <typename T>
T shuffle(T value, int source, bool relative, int line) {
  struct Operands {
    T value;
    int source;
    bool relative;
    T result;
  } mine = {value, source, relative};
  auto exchange = [](const Lanes& lanes) {
    for (int lane = 0; lane < simd_width; lane++) {
      auto* to = static_cast<Operands*>(lanes.operands[lane]);
      if (!to) continue;
      uint source = to->relative ? lane ^ to->source : to->source;
      if (source < simd_width && lanes.operands[source]) {
        to->result = static_cast<Operands*>(lanes.operands[source])->value;
      } else {
        // Metal leaves this undefined, which is harmless as long as nothing uses it.
        __builtin_memset(&to->result, 0xFF, sizeof(T));
      }
    }
  };
  meet_simdgroup(exchange, &mine, line);
  return mine.result;
}

template <typename Operation, typename T>
T reduce(T value, int line) {
  auto fold = [](const Lanes& lanes) {
    T values[simd_width];
    int count = 0;
    for (void* operand : lanes.operands) {
      if (operand) values[count++] = *static_cast<T*>(operand);
    }
    // A tree, whose rounding error is nearer to a GPU's than that of a running total.
    for (int step = 1; step < count; step *= 2) {
      for (int i = 0; i + step < count; i += 2 * step) {
        values[i] = Operation::apply(values[i], values[i + step]);
      }
    }
    for (void* operand : lanes.operands) {
      if (operand) *static_cast<T*>(operand) = values[0];
    }
  };
  meet_simdgroup(fold, &value, line);
  return value;
}

#endif

} // namespace emulator

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags, CALLER_LINE) { emulator::meet_threadgroup(line); }
inline void simdgroup_barrier(mem_flags, CALLER_LINE) { emulator::wait_for_lanes(line); }

// Metal's SIMD-group functions take neither bool nor 64-bit integers.
template <typename T>
using if_simd_type =
    enable_if_t<!is_same_v<T, bool> && !is_same_v<T, long> && !is_same_v<T, ulong>, T>;

#define SHUFFLE(name, relative)                             \
  template <typename T>                                     \
  if_simd_type<T> name(T value, ushort lane, CALLER_LINE) { \
    return emulator::shuffle(value, lane, relative, line);  \
  }
SHUFFLE(simd_shuffle, false)
SHUFFLE(simd_broadcast, false)
SHUFFLE(simd_shuffle_xor, true)
#undef SHUFFLE

#define REDUCTION(name, combined)                           \
  struct name##_operation {                                 \
    template <typename T>                                   \
    static T apply(T a, T b) { return combined; }           \
  };                                                        \
  template <typename T>                                     \
  if_simd_type<T> name(T value, CALLER_LINE) {              \
    return emulator::reduce<name##_operation>(value, line); \
  }
REDUCTION(simd_sum, a + b)
REDUCTION(simd_max, max(a, b))
REDUCTION(simd_min, min(a, b))
REDUCTION(simd_or, a | b)
REDUCTION(simd_and, a & b)
#undef REDUCTION

inline bool simd_any(bool value, CALLER_LINE) { return simd_or(int(value), line); }
inline bool simd_all(bool value, CALLER_LINE) { return simd_and(int(value), line); }

} // namespace metal
