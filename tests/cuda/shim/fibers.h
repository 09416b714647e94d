// The threads of a block as fibers of one host thread. A warp meets at every tensor-core
// instruction, and a switch between fibers takes a hundredth as long as one between threads.
//
// To the thread sanitizer each fiber is a thread, and a switch orders nothing.
#pragma once

#include <ucontext.h>

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define SHIM_TSAN(call) __tsan_##call
#else
#define SHIM_TSAN(call) nullptr
#endif

// For the shim's own bookkeeping, which stands for no access to memory on a card.
#define SHIM_UNSEEN __attribute__((no_sanitize_thread, noinline))

namespace shim {

struct Fiber {
  void* registers[5];
  void* identity;  // for the thread sanitizer
  ucontext_t entry;
  bool started;
};

inline Fiber* running;
inline std::function<void()> work;  // of every fiber; it ends by switching away for good

[[noreturn]] SHIM_UNSEEN __attribute__((no_sanitize_address)) inline void enter(Fiber& fiber) {
  running = &fiber;
  (void)SHIM_TSAN(switch_to_fiber(fiber.identity, __tsan_switch_to_fiber_no_sync));
  if (fiber.started) __builtin_longjmp(fiber.registers, 1);
  fiber.started = true;
  setcontext(&fiber.entry);
  __builtin_trap();
}

// Unlike swapcontext, this makes no system call.
SHIM_UNSEEN __attribute__((no_sanitize_address)) inline void switch_to(Fiber& fiber) {
  if (!__builtin_setjmp(running->registers)) enter(fiber);
}

// Readies a fiber on the stack of this number, which is kept from launch to launch.
inline void prepare(Fiber& fiber, std::size_t number) {
  constexpr std::size_t kBytes = 1 << 18;
  static std::deque<std::unique_ptr<char[]>> stacks;
  while (stacks.size() <= number) stacks.emplace_back(new char[kBytes]);
  fiber.identity = SHIM_TSAN(create_fiber(0)), fiber.started = false;
  getcontext(&fiber.entry);
  fiber.entry.uc_stack = {stacks[number].get(), 0, kBytes};
  makecontext(&fiber.entry, [] { work(); }, 0);
}

}  // namespace shim
