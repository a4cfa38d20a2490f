// Counts what a kernel reads and writes in its buffers.
//
// A kernel that is built for the thread sanitiser announces every access, copies of whole
// structures included. These stand in for the sanitiser's library.

#include <string.h>

#include "launch.h"

namespace {

emulator::Traffic* watched;
unsigned watched_count;

void count(const void* address, size_t bytes, bool written) {
  for (unsigned i = 0; i < watched_count; i++) {
    emulator::Traffic& buffer = watched[i];
    if (address >= buffer.start && address < buffer.start + buffer.size_bytes) {
      (written ? buffer.written_bytes : buffer.read_bytes) += bytes;
    }
  }
}

} // namespace

void emulator::watch(Traffic* buffers, unsigned count) {
  watched = buffers;
  watched_count = count;
}

#define ACCESSES(BYTES)                                                      \
  void __tsan_read##BYTES(void* at) { count(at, BYTES, false); }             \
  void __tsan_write##BYTES(void* at) { count(at, BYTES, true); }             \
  void __tsan_unaligned_read##BYTES(void* at) { count(at, BYTES, false); }   \
  void __tsan_unaligned_write##BYTES(void* at) { count(at, BYTES, true); }

extern "C" {

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

void* __tsan_memmove(void* target, const void* source, size_t bytes) {
  count(source, bytes, false);
  count(target, bytes, true);
  return memmove(target, source, bytes);
}

void* __tsan_memcpy(void* target, const void* source, size_t bytes) {
  return __tsan_memmove(target, source, bytes);
}

void* __tsan_memset(void* target, int value, size_t bytes) {
  count(target, bytes, true);
  return memset(target, value, bytes);
}

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

} // extern "C"
