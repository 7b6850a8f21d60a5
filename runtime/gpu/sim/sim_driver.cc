#include "runtime/gpu/sim/sim_driver.h"

#include <cstring>

#include "runtime/gpu/sim/gemm.h"
#include "runtime/gpu/sim/machine.h"

namespace temper::gpu::sim {
namespace {

std::byte* access_bytes(LaunchContext& context, const std::byte* address, size_t bytes,
                        Access access) {
  return context.memory.access_bytes(context.accessor, context.ordinal, address, bytes, access);
}

void run_command(LaunchContext& context, const KernelLaunch& launch) {
  run_launch(context, launch);
}

void run_command(LaunchContext& context, const Gemm& gemm) { run_gemm(context, gemm); }

void run_command(LaunchContext& context, const Fill& fill) {
  std::memset(access_bytes(context, fill.destination, fill.bytes, Access::write),
              static_cast<int>(fill.value), fill.bytes);
}

struct CommandTask {
  void operator()(LaunchContext& context) const {
    std::visit([&](const auto& work) { run_command(context, work); }, command.work);
  }

  Command command;
};

struct CommandList final : CapturedGraph {
  std::vector<CommandTask> commands;
};

class SimDriver final : public Driver {
 public:
  SimDriver(std::shared_ptr<Machine> machine, int ordinal)
      : machine_(std::move(machine)), ordinal_(ordinal) {}

  DeviceId get_id() const override { return {machine_.get(), ordinal_}; }
  Properties get_properties() const override {
    return {get_device_model().name,
            get_device_model().capability,
            get_device_model().compiled_capability,
            get_device_model().memory_bytes,
            get_device_model().get_max_shared_bytes(),
            get_device_model().multiprocessor_count,
            32,
            1024};
  }
  bool supports_shared_memory(int bytes) const override {
    return bytes <= get_device_model().get_max_shared_bytes();
  }
  bool supports_gemm(const Gemm& /*gemm*/) const override { return true; }

  uint64_t get_free_memory() const override { return machine_->get_free_memory(ordinal_); }
  std::byte* allocate(size_t bytes) override { return machine_->allocate(ordinal_, bytes); }
  void release(std::byte* memory, size_t bytes) noexcept override {
    machine_->release(ordinal_, memory, bytes);
  }
  std::byte* allocate_pinned(size_t bytes) override {
    return std::allocator<std::byte>().allocate(bytes);
  }
  void release_pinned(std::byte* memory, size_t bytes) noexcept override {
    std::allocator<std::byte>().deallocate(memory, bytes);
  }

  DriverStream* create_stream() override { return machine_->create_stream(ordinal_); }
  void destroy_stream(DriverStream* stream) noexcept override { machine_->destroy_stream(stream); }
  void wait_for_stream(DriverStream* stream, DriverStream* other) override {
    machine_->wait_for_stream(stream, other);
  }
  void synchronize(DriverStream* stream) override { machine_->synchronize(stream); }

  void upload(DriverStream* stream, std::byte* destination, const std::byte* source,
              size_t bytes) override {
    machine_->enqueue(stream, "an upload", [=](LaunchContext& context) {
      std::memcpy(access_bytes(context, destination, bytes, Access::write), source, bytes);
    });
  }
  void download(DriverStream* stream, std::byte* destination, const std::byte* source,
                size_t bytes) override {
    machine_->enqueue(stream, "a download", [=](LaunchContext& context) {
      context.memory.download(context.accessor, context.ordinal, destination, source, bytes);
    });
  }
  bool enable_peer_access(int /*ordinal*/) override { return true; }
  void copy_from_peer(DriverStream* stream, std::byte* destination, int ordinal,
                      const std::byte* source, size_t bytes) override {
    machine_->enqueue(stream, "a peer copy", [=](LaunchContext& context) {
      const std::byte* source_bytes =
          context.memory.access_bytes(context.accessor, ordinal, source, bytes, Access::read);
      std::memcpy(access_bytes(context, destination, bytes, Access::write), source_bytes, bytes);
    });
  }

  void submit(DriverStream* stream, const Command& command) override {
    machine_->enqueue(stream, command.name, CommandTask{command});
  }
  std::unique_ptr<CapturedGraph> capture_graph(DriverStream* /*stream*/,
                                               std::span<const Command> commands) override {
    auto list = std::make_unique<CommandList>();
    list->commands.reserve(commands.size());
    for (const Command& command : commands) list->commands.push_back({command});
    return list;
  }
  void launch_graph(DriverStream* stream, const CapturedGraph& graph) override {
    for (const CommandTask& task : static_cast<const CommandList&>(graph).commands) {
      machine_->enqueue(stream, task.command.name, task);
    }
  }

 private:
  const DeviceModel& get_device_model() const { return machine_->get_device_model(ordinal_); }

  std::shared_ptr<Machine> machine_;
  int ordinal_;
};

}  // namespace

std::vector<std::unique_ptr<Driver>> open_simulated_drivers(
    std::vector<DeviceModel> device_models, std::optional<uint64_t> stream_order_seed) {
  std::vector<std::unique_ptr<Driver>> drivers(device_models.size());
  const auto machine = std::make_shared<Machine>(std::move(device_models), stream_order_seed);
  for (size_t ordinal = 0; ordinal < drivers.size(); ++ordinal) {
    drivers[ordinal] = std::make_unique<SimDriver>(machine, static_cast<int>(ordinal));
  }
  return drivers;
}

}  // namespace temper::gpu::sim
