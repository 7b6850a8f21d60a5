#include "runtime/gpu/sim/machine.h"

#include <algorithm>
#include <exception>
#include <list>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace temper::gpu::sim {
namespace {

constexpr size_t kMaxQueuedCount = 1024;

// Takes the elementwise maximum. `destination` must be at least as long as `other`.
void merge_clocks(VectorClock& destination, const VectorClock& other) {
  for (size_t stream = 0; stream < other.size(); ++stream)
    destination[stream] = std::max(destination[stream], other[stream]);
}

}  // namespace

struct Machine::Queue : DriverStream {
  uint32_t id = 0;
  int ordinal = 0;
  std::list<Operation> operations;
  VectorClock clock;  // This queue's own entry is the end time of its latest work.
  std::exception_ptr error;
};

struct Machine::Event {
  Queue* source = nullptr;  // Null once the event has been reached.
  VectorClock clock;
  std::exception_ptr error;
};

Machine::Machine(std::vector<DeviceModel> device_models, std::optional<uint64_t> stream_order_seed)
    : device_models_(std::move(device_models)), used_bytes_(device_models_.size()) {
  if (stream_order_seed) random_.emplace(*stream_order_seed);
}

Machine::~Machine() = default;

uint64_t Machine::get_free_memory(int ordinal) {
  const std::scoped_lock lock(mutex_);
  return device_models_[ordinal].memory_bytes - used_bytes_[ordinal];
}

std::byte* Machine::allocate(int ordinal, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const uint64_t total_bytes = device_models_[ordinal].memory_bytes;
  if (bytes > total_bytes - used_bytes_[ordinal]) {
    fail(ErrorCode::out_of_memory, "{} of its {} are free",
         format_bytes(total_bytes - used_bytes_[ordinal]), format_bytes(total_bytes));
  }
  std::byte* memory = memory_.allocate(ordinal, bytes);
  used_bytes_[ordinal] += bytes;
  return memory;
}

void Machine::release(int ordinal, std::byte* memory, size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  memory_.release(memory);
  used_bytes_[ordinal] -= bytes;
}

DriverStream* Machine::create_stream(int ordinal) {
  const std::scoped_lock lock(mutex_);
  const size_t id =
      std::ranges::find(queues_, nullptr, &std::unique_ptr<Queue>::get) - queues_.begin();
  if (id == AccessEpoch::kMaxStreams)
    fail(ErrorCode::out_of_memory, "the simulator supports at most {} streams", id);
  if (id == queues_.size()) {
    synchronized_.resize(id + 1);
    nonempty_queues_.reserve(synchronized_.capacity());
    queues_.emplace_back();
  }
  queues_[id] = std::make_unique<Queue>(
      Queue{{}, static_cast<uint32_t>(id), ordinal, {}, VectorClock(id + 1)});
  return queues_[id].get();
}

void Machine::destroy_stream(DriverStream* stream) noexcept {
  const std::scoped_lock lock(mutex_);
  auto& queue = static_cast<Queue&>(*stream);
  drain(queue);
  queues_[queue.id].reset();
}

void Machine::wait_for_stream(DriverStream* stream, DriverStream* other) {
  if (stream == other) return;
  const std::scoped_lock lock(mutex_);
  const auto event = std::make_shared<Event>(Event{static_cast<Queue*>(other)});
  push_operation(other, {.event = event});
  push_operation(stream, {.event = event});
}

void Machine::synchronize(DriverStream* stream) {
  const std::scoped_lock lock(mutex_);
  auto& queue = static_cast<Queue&>(*stream);
  drain(queue);
  if (queue.error) std::rethrow_exception(std::exchange(queue.error, nullptr));
}

void Machine::push_operation(DriverStream* stream, Operation operation) {
  auto& queue = static_cast<Queue&>(*stream);
  if (!random_) return execute(queue, operation);
  queue.operations.push_back(std::move(operation));
  if (queue.operations.size() == 1) nonempty_queues_.push_back(&queue);
  ++queued_count_;
  while (queued_count_ > kMaxQueuedCount || (queued_count_ > 0 && random_->next_bool(0.25)))
    run_random_operation();
}

// Runs the next operation of `queue`. If that is a blocked wait, runs one of the stream that blocks
// it instead.
void Machine::run_next_operation(Queue* queue) noexcept {
  while (true) {
    const Event* event = queue->operations.front().event.get();
    if (event == nullptr || event->source == nullptr || event->source == queue) break;
    queue = event->source;
  }
  execute(*queue, queue->operations.front());
  queue->operations.pop_front();
  --queued_count_;
  if (queue->operations.empty()) std::erase(nonempty_queues_, queue);
}

void Machine::run_random_operation() noexcept {
  run_next_operation(random_->choose(nonempty_queues_));
}

void Machine::drain(Queue& queue) noexcept {
  while (!queue.operations.empty()) {
    if (random_->next_bool(0.25)) {
      run_random_operation();
    } else {
      run_next_operation(&queue);
    }
  }
  merge_clocks(synchronized_, queue.clock);
}

void Machine::execute(Queue& queue, const Operation& operation) noexcept {
  try {
    Event* event = operation.event.get();
    if (event == nullptr) {
      if (!queue.error) run_work(queue, operation);
    } else if (event->source == &queue) {
      event->source = nullptr;
      try {
        event->clock = queue.clock;
      } catch (...) {
        queue.error = std::current_exception();
      }
      event->error = queue.error;
    } else {
      if (!queue.error) queue.error = event->error;
      queue.clock.resize(std::max(queue.clock.size(), event->clock.size()));
      merge_clocks(queue.clock, event->clock);
    }
  } catch (...) {
    queue.error = std::current_exception();
  }
}

void Machine::run_work(Queue& queue, const Operation& operation) {
  const uint64_t start = ++time_;
  LaunchContext context{device_models_[queue.ordinal],
                        queue.ordinal,
                        memory_,
                        {start, start, start, start, queue.id, &queue.clock, &synchronized_}};
  context.accessor.detects_races = context.device_model.detects_races;
  const auto finish = [&] { queue.clock[queue.id] = time_ = context.accessor.time; };
  try {
    operation.work(context);
  } catch (const Error& error) {
    finish();
    fail(error.code(), "{} on GPU {} ({}): {}", operation.name, queue.ordinal,
         context.device_model.name, error.what());
  } catch (...) {
    finish();
    throw;
  }
  finish();
}

}  // namespace temper::gpu::sim
