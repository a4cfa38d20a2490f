// One fiber per GPU thread, run in the least forgiving order that Metal allows.
//
// A SIMD group runs alone all the way to its next threadgroup barrier, and a lane runs alone to
// its next SIMD-group operation. So whatever a missing barrier should have waited for has not
// happened yet, in the forward order or in the reverse one.

#include "cpu.h"
#include "launch.h"
#include "memory.h"

namespace emulator {
namespace {

constexpr size_t stack_bytes = 256 << 10;
constexpr size_t stack_guard_bytes = 1 << 20;

// Where a thread is suspended: at a SIMD-group operation, or at a threadgroup barrier if
// `collective` is null. Line 0 means that it has returned.
struct Stop {
  Collective* collective;
  int line;

  bool returned() const { return line == 0; }
  bool operator==(const Stop&) const = default;
};
constexpr Stop at_start = {nullptr, -1};

struct Fiber {
  void* stack_pointer;
  Fiber* next; // Lanes hand over to each other, which halves the number of switches.
  Stop stop;
  void* operands;
};

const Launch* launch;
uint64_t random_state;
Fiber scheduler, fibers[max_threads], *running;
Position positions[max_threads];
char* stacks[max_threads];

unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }
unsigned ceil_div(unsigned a, unsigned b) { return (a + b - 1) / b; }

uint64_t random_below(uint64_t bound) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 32) * bound >> 32;
}

// Fills `turns` with 0 to count - 1 in the order of this launch.
void draw_turns(unsigned* turns, unsigned count) {
  for (unsigned i = 0; i < count; i++) {
    turns[i] = launch->order == Order::reverse ? count - 1 - i : i;
    if (launch->order == Order::random) {
      unsigned other = random_below(i + 1);
      turns[i] = turns[other];
      turns[other] = i;
    }
  }
}

void suspend(Stop stop, void* operands) {
  Fiber* self = running;
  self->stop = stop;
  self->operands = operands;
  running = self->next;
  switch_stack(&self->stack_pointer, running->stack_pointer);
}

void thread_main() {
  launch->entry(launch->buffers, &positions[running - fibers]);
  suspend({}, nullptr);
}

// Folds one more thread's stop into the stop that the others agreed on.
Stop agree(Stop agreed, Stop other, const char* group) {
  if (agreed.returned()) return other;
  if (other.returned() || other == agreed) return agreed;
  fail(agreed.line, "a %s diverged: some of its threads wait here and others at line %d", group,
       other.line);
}

// Runs each live lane once, up to its next stop.
void step_lanes(Fiber* lanes, const unsigned* turns, unsigned count) {
  running = &scheduler;
  for (unsigned turn = count; turn-- > 0;) {
    Fiber* lane = &lanes[turns[turn]];
    if (lane->stop.returned()) continue;
    lane->next = running;
    running = lane;
  }
  if (running != &scheduler) switch_stack(&scheduler.stack_pointer, running->stack_pointer);
}

// Runs a SIMD group until it reaches a threadgroup barrier or returns.
Stop run_simdgroup(Fiber* lanes, unsigned count) {
  unsigned turns[simd_width];
  draw_turns(turns, count);
  Lanes met = {};
  while (true) {
    step_lanes(lanes, turns, count);
    Stop stop = {};
    for (unsigned lane = 0; lane < count; lane++) {
      stop = agree(stop, lanes[lane].stop, "SIMD group");
      met.operands[lane] = lanes[lane].operands;
    }
    if (!stop.collective) return stop;
    met.line = stop.line;
    stop.collective(met);
  }
}

void start_fiber(unsigned index) {
  if (!stacks[index]) stacks[index] = map_guarded(stack_bytes, stack_guard_bytes);
  if (!stacks[index]) fail(0, "the emulator has no room for the stack of thread %u", index);
  // Stacks that all began on a page boundary would fight over the same cache sets.
  char* top = stacks[index] + stack_bytes - index % simd_width * 128;
  fibers[index] = {fresh_stack(top, thread_main), nullptr, at_start, nullptr};
}

// Starts the threads of the threadgroup with this flat index, and returns their number.
unsigned start_threadgroup(unsigned flat_index) {
  Position shared = {.threads_per_simdgroup = simd_width};
  unsigned count = 1;
  for (int axis = 0; axis < 3; axis++) {
    unsigned grid = launch->grid[axis], full = launch->threadgroup[axis];
    unsigned groups = ceil_div(grid, full), group = flat_index % groups;
    flat_index /= groups;
    shared.threads_per_grid[axis] = grid;
    shared.threadgroups_per_grid[axis] = groups;
    shared.threadgroup_position_in_grid[axis] = group;
    shared.thread_position_in_grid[axis] = group * full;
    // MLX dispatches threads, not threadgroups, so the last one on an axis may be smaller.
    shared.threads_per_threadgroup[axis] = least(full, grid - group * full);
    count *= shared.threads_per_threadgroup[axis];
  }
  shared.simdgroups_per_threadgroup = ceil_div(count, simd_width);

  for (unsigned index = 0; index < count; index++) {
    Position& position = positions[index] = shared;
    position.thread_index_in_threadgroup = index;
    position.thread_index_in_simdgroup = index % simd_width;
    position.simdgroup_index_in_threadgroup = index / simd_width;
    for (unsigned axis = 0, rest = index; axis < 3; axis++) {
      unsigned offset = rest % shared.threads_per_threadgroup[axis];
      rest /= shared.threads_per_threadgroup[axis];
      position.thread_position_in_threadgroup[axis] = offset;
      position.thread_position_in_grid[axis] += offset;
    }
    start_fiber(index);
  }
  return count;
}

void run_threadgroup(unsigned flat_index) {
  poison_threadgroup_memory();
  unsigned threads = start_threadgroup(flat_index);
  unsigned simdgroups = ceil_div(threads, simd_width);
  Stop barrier;
  do {
    unsigned turns[max_threads / simd_width];
    draw_turns(turns, simdgroups);
    barrier = {};
    for (unsigned turn = 0; turn < simdgroups; turn++) {
      unsigned first = turns[turn] * simd_width;
      Stop stop = run_simdgroup(fibers + first, least(simd_width, threads - first));
      barrier = agree(barrier, stop, "threadgroup");
    }
    *launch->barriers += !barrier.returned();
  } while (!barrier.returned());
}

} // namespace

void meet_simdgroup(Collective* collective, void* operands, int line) {
  suspend({collective, line}, operands);
}

void meet_threadgroup(int line) { suspend({nullptr, line}, nullptr); }

void run_grid(const Launch& requested) {
  launch = &requested;
  random_state = launch->seed;
  watch(launch->traffic, launch->traffic_count);
  reset_threadgroup_memory(launch->threadgroup_limit_bytes);
  uint64_t groups = 1;
  for (int axis = 0; axis < 3; axis++) {
    groups *= ceil_div(launch->grid[axis], launch->threadgroup[axis]);
  }
  uint64_t first = launch->order == Order::random ? random_below(groups) : 0;
  for (uint64_t i = 0; i < groups; i++) {
    run_threadgroup(launch->order == Order::reverse ? groups - 1 - i : (first + i) % groups);
  }
}

} // namespace emulator
