// Memory between guard pages, and the threadgroup variables that live in it.
#pragma once

#include <stddef.h>

namespace emulator {

// Zero pages, mapped on first touch, whose last byte lies just before a guard. Null on failure.
extern "C" char* map_guarded(size_t bytes, size_t guard_bytes);
extern "C" void unmap_guarded(char* start, size_t bytes, size_t guard_bytes);

// Drops the variables of the last launch and sets how much the next may declare.
void reset_threadgroup_memory(size_t limit_bytes);
void poison_threadgroup_memory();

// The name of the threadgroup variable whose guards hold `address`, or null.
const char* threadgroup_variable_near(const void* address);

} // namespace emulator
