#include "fuzz/check/host_memory.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace temper::fuzz {
namespace {

// `operator new` takes no context, so this state must be global.
thread_local HostAllocationFault* current_fault = nullptr;
std::atomic<bool> is_counting = false;  // Avoids a contended counter in other commands.
std::atomic<int64_t> live_allocation_count = 0;

}  // namespace

int64_t get_live_host_allocation_count() {
  is_counting = true;
  return live_allocation_count;
}

HostAllocationFault::Scope::Scope(HostAllocationFault& fault) { current_fault = &fault; }
HostAllocationFault::Scope::~Scope() { current_fault = nullptr; }

#ifdef TEMPER_KEEPS_NEW
bool is_operator_new_replaced() { return false; }
#else
bool is_operator_new_replaced() { return true; }
#endif

}  // namespace temper::fuzz

// An impossibly large allocation must fail as it does without a sanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizers look for these names.
extern "C" const char* __asan_default_options() { return "allocator_may_return_null=1"; }
extern "C" const char* __tsan_default_options() { return "allocator_may_return_null=1"; }
extern "C" const char* __ubsan_default_options() { return "print_stacktrace=1"; }
// NOLINTEND(bugprone-reserved-identifier)

#ifndef TEMPER_KEEPS_NEW

namespace {

using std::align_val_t;
using std::nothrow_t;
using namespace temper::fuzz;

constexpr auto kDefaultAlignment = align_val_t{alignof(std::max_align_t)};

void update_live_count(int64_t change) {
  if (is_counting.load(std::memory_order_relaxed)) {
    live_allocation_count.fetch_add(change, std::memory_order_relaxed);
  }
}

void* try_allocate(size_t bytes, align_val_t alignment) noexcept {
  if (current_fault != nullptr && current_fault->should_fail_next()) return nullptr;
  bytes = std::max<size_t>(bytes, 1);
  void* memory = nullptr;
  if (alignment <= kDefaultAlignment) {
    memory = std::malloc(bytes);
  } else if (posix_memalign(&memory, static_cast<size_t>(alignment), bytes) != 0) {
    return nullptr;
  }
  if (memory != nullptr) update_live_count(1);
  return memory;
}

void* allocate(size_t bytes, align_val_t alignment) {
  void* memory = try_allocate(bytes, alignment);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void release(void* memory) noexcept {
  if (memory != nullptr) update_live_count(-1);
  std::free(memory);
}

}  // namespace

// Every overload is replaced, since those of AddressSanitizer do not call one another.
// clang-format off
void* operator new(size_t size) { return allocate(size, kDefaultAlignment); }
void* operator new[](size_t size) { return allocate(size, kDefaultAlignment); }
void* operator new(size_t size, align_val_t align) { return allocate(size, align); }
void* operator new[](size_t size, align_val_t align) { return allocate(size, align); }
void* operator new(size_t size, const nothrow_t&) noexcept { return try_allocate(size, kDefaultAlignment); }
void* operator new[](size_t size, const nothrow_t&) noexcept { return try_allocate(size, kDefaultAlignment); }
void* operator new(size_t size, align_val_t align, const nothrow_t&) noexcept {
  return try_allocate(size, align);
}
void* operator new[](size_t size, align_val_t align, const nothrow_t&) noexcept {
  return try_allocate(size, align);
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete[](void* memory) noexcept { release(memory); }
void operator delete(void* memory, size_t) noexcept { release(memory); }
void operator delete[](void* memory, size_t) noexcept { release(memory); }
void operator delete(void* memory, align_val_t) noexcept { release(memory); }
void operator delete[](void* memory, align_val_t) noexcept { release(memory); }
void operator delete(void* memory, size_t, align_val_t) noexcept { release(memory); }
void operator delete[](void* memory, size_t, align_val_t) noexcept { release(memory); }
void operator delete(void* memory, const nothrow_t&) noexcept { release(memory); }
void operator delete[](void* memory, const nothrow_t&) noexcept { release(memory); }
void operator delete(void* memory, align_val_t, const nothrow_t&) noexcept { release(memory); }
void operator delete[](void* memory, align_val_t, const nothrow_t&) noexcept { release(memory); }
// clang-format on

#endif
