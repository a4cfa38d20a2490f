// The way in from Python. Whatever a kernel does wrong comes back out as a Failure.

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "cpu.h"
#include "launch.h"
#include "memory.h"

namespace emulator {
namespace {

constexpr int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

Failure* failure;
sigjmp_buf abandon;
pthread_t launcher;
struct sigaction previous_actions[NSIG];
// A fiber that overflowed its stack has none left to run the handler on.
char handler_stack[256 << 10];

void on_signal(int signal, siginfo_t* info, void*) {
  if (!pthread_equal(pthread_self(), launcher)) {
    // Not the kernel's doing. The instruction faults again, into the handler it should have had.
    sigaction(signal, &previous_actions[signal], nullptr);
    return;
  }
  if (signal != SIGSEGV && signal != SIGBUS) fail(0, "a thread trapped: %s", strsignal(signal));
  if (const char* name = threadgroup_variable_near(info->si_addr)) {
    fail(0, "out-of-bounds access to the threadgroup variable `%s`", name);
  }
  failure->address = info->si_addr;
  fail(0, "out-of-bounds access");
}

// The start of the record that clang's undefined-behaviour checks pass to their handlers.
struct CheckedLine {
  const char* file;
  int line;

  // A check inside the stand-in headers has a line of theirs, which would only mislead.
  int in_kernel() const { return strcmp(file, "kernel.metal") == 0 ? line : 0; }
};

} // namespace

void fail(int line, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure->message, sizeof failure->message, format, arguments);
  va_end(arguments);
  failure->line = line;
  siglongjmp(abandon, 1);
}

#define ON_FAILED_CHECK(check, message)                                   \
  extern "C" void __ubsan_handle_##check##_abort(const CheckedLine* at) { \
    fail(at->in_kernel(), message);                                       \
  }

ON_FAILED_CHECK(out_of_bounds, "out-of-bounds index into an array")
ON_FAILED_CHECK(add_overflow, "a signed sum overflowed")
ON_FAILED_CHECK(sub_overflow, "a signed difference overflowed")
ON_FAILED_CHECK(mul_overflow, "a signed product overflowed")
ON_FAILED_CHECK(negate_overflow, "a signed negation overflowed")
ON_FAILED_CHECK(divrem_overflow, "an integer division by zero, or one that overflowed")

// Leaves `report` untouched if all went well. One call at a time.
extern "C" void dispatch(const Launch* launch, Failure* report) {
  failure = report;
  launcher = pthread_self();

  stack_t stack = {.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, previous_stack;
  sigaltstack(&stack, &previous_stack);
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int signal : signals) sigaction(signal, &action, &previous_actions[signal]);
  // Metal may flush subnormal floats to zero, so a kernel must not count on them.
  const uint64_t previous_mode = float_mode();
  set_float_mode(previous_mode | flush_subnormals);

  if (sigsetjmp(abandon, 1) == 0) run_grid(*launch);

  set_float_mode(previous_mode);
  for (int signal : signals) sigaction(signal, &previous_actions[signal], nullptr);
  sigaltstack(&previous_stack, nullptr);
}

} // namespace emulator
