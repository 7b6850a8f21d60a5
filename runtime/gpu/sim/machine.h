// A simulated machine: its GPUs, their memory, and their streams.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/base/random.h"
#include "runtime/gpu/driver.h"
#include "runtime/gpu/sim/thread.h"

namespace temper::gpu::sim {

// Thread-safe. One mutex protects the machine, and work runs on the host thread that has locked it.
class Machine {
 public:
  // Without `stream_order_seed`, work runs when it is enqueued. With it, work is deferred and runs
  // in a seeded order that respects only stream order and waits.
  Machine(std::vector<DeviceModel> device_models, std::optional<uint64_t> stream_order_seed);
  ~Machine();

  const DeviceModel& get_device_model(int ordinal) const { return device_models_[ordinal]; }

  uint64_t get_free_memory(int ordinal);
  std::byte* allocate(int ordinal, size_t bytes);
  void release(int ordinal, std::byte* memory, size_t bytes) noexcept;

  DriverStream* create_stream(int ordinal);
  void destroy_stream(DriverStream* stream) noexcept;
  void wait_for_stream(DriverStream* stream, DriverStream* other);
  // Runs the queued work of `stream` and throws its first error since the last call. Work after
  // that error is skipped.
  void synchronize(DriverStream* stream);

  // Enqueues work(context). `name` is a string literal, used in error messages.
  template <class Work>
  void enqueue(DriverStream* stream, std::string_view name, const Work& work) {
    const std::scoped_lock lock(mutex_);
    // A reference fits in std::function's inline storage, so work that runs immediately does not
    // allocate.
    push_operation(stream, {.name = name, .work = random_ ? Task(work) : Task(std::cref(work))});
  }

 private:
  using Task = std::function<void(LaunchContext&)>;
  struct Queue;
  struct Event;

  // Work, an event record or an event wait.
  struct Operation {
    std::string_view name;
    Task work;
    std::shared_ptr<Event> event;
  };

  void push_operation(DriverStream* stream, Operation operation);
  void run_next_operation(Queue* queue) noexcept;
  void run_random_operation() noexcept;
  void drain(Queue& queue) noexcept;
  void execute(Queue& queue, const Operation& operation) noexcept;
  void run_work(Queue& queue, const Operation& operation);

  const std::vector<DeviceModel> device_models_;
  std::mutex mutex_;
  std::vector<uint64_t> used_bytes_;
  SimulatedMemory memory_;
  std::optional<Random> random_;
  std::vector<std::unique_ptr<Queue>> queues_;  // By id; null where one was destroyed.
  std::vector<Queue*> nonempty_queues_;         // In no particular order.
  size_t queued_count_ = 0;
  uint64_t time_ = 0;
  VectorClock synchronized_;
};

}  // namespace temper::gpu::sim
