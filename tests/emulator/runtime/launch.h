// One dispatch, as Python describes it. The structures in native.py mirror these.
#pragma once

#include "abi.h"

namespace emulator {

constexpr int max_threads = 1024;

enum class Order : int { forward, reverse, random };

// What a launch did to one buffer.
struct Traffic {
  const char* start;
  unsigned long size_bytes, read_bytes, written_bytes;
};

struct Launch {
  void (*entry)(void* const* buffers, const Position* position);
  void* const* buffers;
  unsigned grid[3];
  unsigned threadgroup[3];
  Order order;
  unsigned seed;
  unsigned threadgroup_limit_bytes;
  Traffic* traffic; // One for each buffer, if the kernel was built for counting.
  unsigned traffic_count;
  unsigned long* barriers; // Goes up each time a threadgroup passes one.
};

struct Failure {
  char message[256];
  int line;
  const void* address; // Set when a thread touched memory that is not its own.
};

void watch(Traffic* buffers, unsigned count);

// Runs every threadgroup of the grid, one after another.
void run_grid(const Launch& launch);

} // namespace emulator
