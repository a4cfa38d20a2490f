// All that depends on the processor: switching stacks and flushing subnormals.
#pragma once

#include <stdint.h>
#include <string.h>

namespace emulator {

// Saves the callee-saved registers and the stack pointer in `*from`, and resumes `to`.
// swapcontext would do, but its system call costs a hundred times the switch itself.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);

#if defined(__x86_64__)

// Six registers, the return address, and padding that aligns the stack as a call would.
constexpr int frame_words = 8, return_address_word = 6;
constexpr uint64_t flush_subnormals = 0x8040;

inline uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }

#elif defined(__aarch64__)

// x19 to x30, then d8 to d15.
constexpr int frame_words = 20, return_address_word = 11;
constexpr uint64_t flush_subnormals = 1 << 24;

inline uint64_t float_mode() { return __builtin_arm_rsr64("fpcr"); }
inline void set_float_mode(uint64_t mode) { __builtin_arm_wsr64("fpcr", mode); }

#else
#error "The emulator runs on x86-64 and aarch64."
#endif

// A stack pointer at which switch_stack enters `start`, which must not return.
inline void* fresh_stack(char* top, void (*start)()) {
  void** frame = reinterpret_cast<void**>(top) - frame_words;
  memset(frame, 0, frame_words * sizeof(void*));
  frame[return_address_word] = reinterpret_cast<void*>(start);
  return frame;
}

} // namespace emulator
