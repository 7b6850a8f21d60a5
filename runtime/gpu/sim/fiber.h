// A separate stack for a simulated thread, so that it can suspend at a barrier.
#pragma once

#include <cstddef>

namespace temper::gpu::sim {

// A fiber runs many tasks in sequence, because creating one per task is many times slower under
// ASan. It must stay on the host thread that created it.
class Fiber {
 public:
  using Task = void (*)(Fiber& fiber, void* argument) noexcept;

  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  // No task may be suspended.
  ~Fiber();

  // Each returns when the task yields or ends.
  void start(Task task, void* argument);
  void resume();
  // Called by the task.
  void yield();

 private:
  struct Entry;

  void* stack_;
  void* context_ = nullptr;  // The saved context of the side that is not running.
  Task task_ = nullptr;
  void* argument_ = nullptr;

  // State for the sanitizers' fiber annotations.
  [[maybe_unused]] const void* host_stack_ = nullptr;
  [[maybe_unused]] size_t host_stack_bytes_ = 0;
  [[maybe_unused]] void* tsan_fiber_ = nullptr;
  [[maybe_unused]] void* tsan_host_ = nullptr;
};

}  // namespace temper::gpu::sim
