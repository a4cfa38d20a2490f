// clang calls this to round a float to bfloat, and we do not link its support library.

#include <stdint.h>

extern "C" __bf16 __truncsfbf2(float value) {
  uint32_t bits = __builtin_bit_cast(uint32_t, value);
  uint32_t to_nearest_even = 0x7FFF + (bits >> 16 & 1);
  uint16_t rounded = value != value ? 0x7FC0 : (bits + to_nearest_even) >> 16;
  return __builtin_bit_cast(__bf16, rounded);
}
