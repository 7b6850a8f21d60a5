// The packaged boost::context::fiber does not annotate its switches for the sanitizers, so this
// file uses make_fcontext and jump_fcontext directly.
#include "runtime/gpu/sim/fiber.h"

#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>

#include "runtime/base/error.h"

#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
#define UNDER_ASAN(...) __VA_ARGS__
#else
#define UNDER_ASAN(...)
#endif
#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#include <sanitizer/tsan_interface.h>
#define UNDER_TSAN(...) __VA_ARGS__
#else
#define UNDER_TSAN(...)
#endif

namespace temper::gpu::sim {
namespace {

using boost::context::detail::jump_fcontext;
using boost::context::detail::make_fcontext;
using boost::context::detail::transfer_t;

// The guard region is at least one page on any host.
constexpr size_t kGuardBytes = size_t{64} << 10;
constexpr size_t kStackBytes = size_t{256} << 10;

}  // namespace

struct Fiber::Entry {
  [[noreturn]] static void run(transfer_t from) noexcept {
    Fiber& fiber = *static_cast<Fiber*>(from.data);
    UNDER_ASAN(
        __sanitizer_finish_switch_fiber(nullptr, &fiber.host_stack_, &fiber.host_stack_bytes_));
    fiber.context_ = from.fctx;
    while (true) {
      fiber.task_(fiber, fiber.argument_);
      fiber.yield();
    }
  }
};

Fiber::Fiber()
    : stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0)) {
  if (stack_ == MAP_FAILED) throw Error(get_host_out_of_memory_error());
  mprotect(stack_, kGuardBytes, PROT_NONE);
  context_ = make_fcontext(static_cast<std::byte*>(stack_) + kStackBytes, kStackBytes - kGuardBytes,
                           Entry::run);
  UNDER_TSAN(tsan_fiber_ = __tsan_create_fiber(0));
}

Fiber::~Fiber() {
  UNDER_TSAN(__tsan_destroy_fiber(tsan_fiber_));
  UNDER_ASAN(__asan_unpoison_memory_region(stack_, kStackBytes));
  munmap(stack_, kStackBytes);
}

void Fiber::start(Task task, void* argument) {
  task_ = task;
  argument_ = argument;
  resume();
}

void Fiber::resume() {
  UNDER_ASAN(void* frames = nullptr; __sanitizer_start_switch_fiber(&frames, stack_, kStackBytes));
  void* const context = context_;
  UNDER_TSAN(tsan_host_ = __tsan_get_current_fiber(); __tsan_switch_to_fiber(tsan_fiber_, 0));
  context_ = jump_fcontext(context, this).fctx;
  UNDER_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Fiber::yield() {
  UNDER_ASAN(void* frames = nullptr;
             __sanitizer_start_switch_fiber(&frames, host_stack_, host_stack_bytes_));
  void* const context = context_;
  UNDER_TSAN(__tsan_switch_to_fiber(tsan_host_, 0));
  context_ = jump_fcontext(context, nullptr).fctx;
  UNDER_ASAN(__sanitizer_finish_switch_fiber(frames, &host_stack_, &host_stack_bytes_));
}

}  // namespace temper::gpu::sim
