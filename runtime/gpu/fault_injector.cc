#include "runtime/gpu/fault_injector.h"

#include "runtime/base/error.h"
#include "runtime/gpu/command.h"

namespace temper::gpu {

class FaultInjector::FaultInjectingDriver final : public Driver {
 public:
  FaultInjectingDriver(FaultInjector& injector, std::unique_ptr<Driver> driver)
      : injector_(injector), driver_(std::move(driver)) {}

  DeviceId get_id() const override { return driver_->get_id(); }
  bool supports_shared_memory(int bytes) const override {
    return driver_->supports_shared_memory(bytes);
  }
  bool supports_gemm(const Gemm& gemm) const override { return driver_->supports_gemm(gemm); }
  uint64_t get_free_memory() const override { return driver_->get_free_memory(); }
  bool enable_peer_access(int ordinal) override { return driver_->enable_peer_access(ordinal); }

  Properties get_properties() const override {
    const PropertyOverrides& overrides = injector_.faults_.properties;
    Properties properties = driver_->get_properties();
    properties.max_shared_bytes = overrides.shared_memory.value_or(properties.max_shared_bytes);
    properties.multiprocessor_count =
        overrides.multiprocessor_count.value_or(properties.multiprocessor_count);
    properties.warp_size = overrides.warp_size.value_or(properties.warp_size);
    properties.threads_per_block =
        overrides.threads_per_block.value_or(properties.threads_per_block);
    return properties;
  }

  std::byte* allocate(size_t bytes) override {
    on_allocation();
    return record_allocation(driver_->allocate(bytes), bytes);
  }
  void release(std::byte* memory, size_t bytes) noexcept override {
    driver_->release(memory, bytes);
    record_release(bytes);
  }
  std::byte* allocate_pinned(size_t bytes) override {
    on_allocation();
    return record_allocation(driver_->allocate_pinned(bytes), bytes);
  }
  void release_pinned(std::byte* memory, size_t bytes) noexcept override {
    driver_->release_pinned(memory, bytes);
    record_release(bytes);
  }

  DriverStream* create_stream() override {
    check_not_lost();
    DriverStream* stream = driver_->create_stream();
    ++injector_.live_stream_count_;
    return stream;
  }
  void destroy_stream(DriverStream* stream) noexcept override {
    driver_->destroy_stream(stream);
    --injector_.live_stream_count_;
  }
  void wait_for_stream(DriverStream* stream, DriverStream* other) override {
    check_not_lost();
    driver_->wait_for_stream(stream, other);
  }
  void synchronize(DriverStream* stream) override {
    driver_->synchronize(stream);
    check_not_lost();
  }

  void upload(DriverStream* stream, std::byte* destination, const std::byte* source,
              size_t bytes) override {
    on_copy();
    driver_->upload(stream, destination, source, bytes);
  }
  void download(DriverStream* stream, std::byte* destination, const std::byte* source,
                size_t bytes) override {
    on_copy();
    driver_->download(stream, destination, source, bytes);
  }
  void copy_from_peer(DriverStream* stream, std::byte* destination, int ordinal,
                      const std::byte* source, size_t bytes) override {
    on_copy();
    driver_->copy_from_peer(stream, destination, ordinal, source, bytes);
    if (injector_.faults_.corrupt_peer_copies) {
      driver_->submit(stream, {Fill{destination, std::byte{0x5a}, bytes}, "a corrupt copy"});
    }
  }

  void submit(DriverStream* stream, const Command& command) override {
    if (std::holds_alternative<Fill>(command.work)) {
      on_copy();
    } else {
      on_launch();
    }
    driver_->submit(stream, command);
  }
  std::unique_ptr<CapturedGraph> capture_graph(DriverStream* stream,
                                               std::span<const Command> commands) override {
    on_allocation();
    return driver_->capture_graph(stream, commands);
  }
  void launch_graph(DriverStream* stream, const CapturedGraph& graph) override {
    on_launch();
    driver_->launch_graph(stream, graph);
  }

 private:
  void on_allocation() {
    count_call_and_inject(injector_.allocation_count_, injector_.faults_.fail_allocation,
                          "allocation");
  }
  void on_launch() {
    count_call_and_inject(injector_.launch_count_, injector_.faults_.fail_launch, "launch");
  }
  void on_copy() {
    count_call_and_inject(injector_.copy_count_, injector_.faults_.fail_copy, "copy");
  }

  void count_call_and_inject(Counter& counter, std::optional<uint64_t> failing_index,
                             std::string_view call_kind) {
    check_not_lost();
    const uint64_t call_index = counter++;
    if (injector_.call_count_++ == injector_.faults_.lose_device) {
      ++injector_.fired_fault_count_;
      is_lost_ = true;
      check_not_lost();
    }
    if (call_index == failing_index) {
      ++injector_.fired_fault_count_;
      fail(ErrorCode::out_of_memory, "{} {} failed, by an injected fault", call_kind, call_index);
    }
  }

  void check_not_lost() const {
    if (is_lost_) {
      fail(ErrorCode::device_lost, "GPU {} was lost, by an injected fault; start a new process",
           driver_->get_id().ordinal);
    }
  }

  std::byte* record_allocation(std::byte* memory, size_t bytes) {
    ++injector_.live_allocation_count_;
    injector_.live_bytes_ += bytes;
    return memory;
  }
  void record_release(size_t bytes) {
    --injector_.live_allocation_count_;
    injector_.live_bytes_ -= bytes;
  }

  FaultInjector& injector_;
  std::unique_ptr<Driver> driver_;
  std::atomic<bool> is_lost_ = false;
};

std::unique_ptr<Driver> FaultInjector::wrap(std::unique_ptr<Driver> driver) {
  return std::make_unique<FaultInjectingDriver>(*this, std::move(driver));
}

DriverCounts FaultInjector::get_counts() const {
  return {allocation_count_,      launch_count_, copy_count_,       fired_fault_count_,
          live_allocation_count_, live_bytes_,   live_stream_count_};
}

}  // namespace temper::gpu
