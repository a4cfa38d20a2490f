#include "memory.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "abi.h"

namespace emulator {
namespace {

// All ones is a NaN in half, bfloat and float alike.
constexpr int poison = 0xFF;
constexpr size_t variable_guard_bytes = 1 << 20;
constexpr int max_variables = 64;

struct Variable {
  const char* name;
  char* start;
  size_t bytes;
};

Variable variables[max_variables];
int variable_count;
size_t declared_bytes, allowed_bytes;

size_t whole_pages(size_t bytes) {
  size_t page = getpagesize();
  return (bytes + page - 1) / page * page;
}

} // namespace

char* map_guarded(size_t bytes, size_t guard_bytes) {
  size_t usable = whole_pages(bytes);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* mapping = mmap(nullptr, usable + 2 * guard_bytes, PROT_NONE, flags, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* first_page = static_cast<char*>(mapping) + guard_bytes;
  if (mprotect(first_page, usable, PROT_READ | PROT_WRITE) != 0) return nullptr;
  // Only one end can touch a guard. A read just before the start finds poison instead.
  memset(first_page, poison, usable - bytes);
  return first_page + usable - bytes;
}

void unmap_guarded(char* start, size_t bytes, size_t guard_bytes) {
  size_t usable = whole_pages(bytes);
  munmap(start + bytes - usable - guard_bytes, usable + 2 * guard_bytes);
}

void* threadgroup_variable(const char* name, unsigned long bytes) {
  for (int i = 0; i < variable_count; i++) {
    if (variables[i].name == name) return variables[i].start;
  }
  declared_bytes += bytes;
  if (declared_bytes > allowed_bytes) {
    fail(0, "`%s` brings threadgroup memory to %zu bytes and the limit is %zu", name,
         declared_bytes, allowed_bytes);
  }
  char* start = variable_count < max_variables ? map_guarded(bytes, variable_guard_bytes) : nullptr;
  if (!start) fail(0, "the emulator has no room for the threadgroup variable `%s`", name);
  variables[variable_count++] = {name, start, bytes};
  return memset(start, poison, bytes);
}

void reset_threadgroup_memory(size_t limit_bytes) {
  for (int i = 0; i < variable_count; i++) {
    unmap_guarded(variables[i].start, variables[i].bytes, variable_guard_bytes);
  }
  variable_count = 0;
  declared_bytes = 0;
  allowed_bytes = limit_bytes;
}

void poison_threadgroup_memory() {
  for (int i = 0; i < variable_count; i++) memset(variables[i].start, poison, variables[i].bytes);
}

const char* threadgroup_variable_near(const void* address) {
  for (int i = 0; i < variable_count; i++) {
    const auto& [name, start, bytes] = variables[i];
    if (address >= start - variable_guard_bytes && address < start + bytes + variable_guard_bytes) {
      return name;
    }
  }
  return nullptr;
}

} // namespace emulator
