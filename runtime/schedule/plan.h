// A plan: the immutable list of steps that runs one graph on one device set, and each tensor's
// location.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/graph/device.h"
#include "runtime/graph/graph.h"

namespace temper {

// The host is device 0, and GPU n is device n + 1.
using DeviceIndex = uint32_t;
inline constexpr DeviceIndex kHost = 0;

// Each device has a stream for kernels, and one for copies that overlap them.
using StreamIndex = uint32_t;
constexpr StreamIndex get_compute_stream(DeviceIndex device) { return 2 * device; }
constexpr StreamIndex get_copy_stream(DeviceIndex device) { return 2 * device + 1; }
constexpr DeviceIndex get_stream_device(StreamIndex stream) { return stream / 2; }

using BufferIndex = uint32_t;
using StepIndex = uint32_t;

// One value, or one workspace, on one device.
struct Buffer {
  // The offset of a persistent tensor, which is stored outside the arena.
  static constexpr uint64_t kPersistent = UINT64_MAX;
  // The offset of a value inside a fused launch, which only a traced run stores.
  static constexpr uint64_t kUnstored = UINT64_MAX - 1;

  uint64_t offset;  // In the device's arena.
  uint64_t bytes;
  DeviceIndex device;
  NodeId node;
  // The live range: from the start of `first_step` to the end of `last_step`.
  StepIndex first_step;
  StepIndex last_step;

  bool is_persistent() const { return offset == kPersistent; }
  bool is_in_arena() const { return offset < kUnstored; }
};

enum class StepKind : uint8_t {
  upload,    // Operands: the buffer, which gets input `node`.
  download,  // Operands: the buffer, which holds output `node`.
  launch,    // Operands: the inputs, the output, and the workspace if the kernel has one.
  // Operands: the inputs and the output of each node, and the workspace if the kernel has one.
  // `node` is the last of them.
  fused_launch,
  copy,  // Operands: the source and the destination, on two devices.
  // `stream` waits for all earlier steps of stream `detail`. It accesses no memory: an operand is a
  // buffer that a copy may use until then.
  wait,
};

struct Step {
  StreamIndex stream;
  NodeId node;
  uint32_t operands_end;
  uint32_t detail : 29;  // Of a launch, its index in Plan::launches or Plan::fused_launches.
  StepKind kind : 3;
};

// The state shared by all launches of one node signature on one device.
struct Launch {
  KernelRequest request;
  std::shared_ptr<const Kernel> kernel;  // Null if the output is empty.
  DeviceIndex device;
  uint32_t overwritable_input_mask = 0;  // Bit i is set if the output may overwrite input i.
  uint64_t node_count = 0;

  size_t get_workspace_bytes() const { return kernel ? kernel->get_info().workspace_bytes : 0; }
};

// The state shared by all launches of one Fusion on one device.
struct FusedLaunch {
  std::vector<Launch> nodes;      // All have the same kernel, device and node count.
  uint32_t stored_node_mask = 0;  // Bit i is set if every run stores the value of node i.

  bool is_stored(size_t index) const { return (stored_node_mask >> index & 1) != 0; }
};

// A node that a run binds to the caller's memory.
struct GraphBinding {
  NodeId node;
  uint32_t type_index;  // Index in Plan::types.
};

struct PersistentBinding : GraphBinding {
  Op op;
  BufferIndex buffer;
};

struct DeviceFootprint {
  uint64_t arena_bytes = 0;
  uint64_t peak_live_bytes = 0;  // A lower bound on `arena_bytes` for these steps.
};

struct Plan {
  std::vector<Step> steps;
  std::vector<BufferIndex> operands;
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
  std::vector<FusedLaunch> fused_launches;
  std::vector<NodeId> fused_nodes;  // The nodes of all fused launches, in order of their steps.
  std::vector<DeviceFootprint> footprints;  // By device.

  // Each in order of node id.
  std::vector<GraphBinding> inputs;
  std::vector<GraphBinding> outputs;
  std::vector<PersistentBinding> persistent_tensors;
  std::vector<TensorType> types;

  NodeNames names;
  uint64_t node_count = 0;

  std::span<const BufferIndex> get_operands(StepIndex step) const {
    const uint32_t begin = step == 0 ? 0 : steps[step - 1].operands_end;
    return {operands.data() + begin, steps[step].operands_end - begin};
  }

  // Returns the nodes that `step` computes, which are none unless it is a launch or a fused launch.
  std::span<const Launch> get_launches(StepIndex step) const {
    if (steps[step].kind == StepKind::launch) return {&launches[steps[step].detail], 1};
    if (steps[step].kind != StepKind::fused_launch) return {};
    return fused_launches[steps[step].detail].nodes;
  }

  // Calls visit(launch, input buffers, output buffer) for each node that `step` computes.
  template <class Visitor>
  void for_each_node(StepIndex step, const Visitor& visit) const {
    std::span<const BufferIndex> rest = get_operands(step);
    for (const Launch& launch : get_launches(step)) {
      const size_t input_count = launch.request.inputs.size();
      visit(launch, rest.first(input_count), rest[input_count]);
      rest = rest.subspan(input_count + 1);
    }
  }

  // Returns the number of nodes computed on a GPU. Leaves and views are not counted.
  uint64_t count_gpu_nodes() const;
  // Returns the host memory that the plan itself uses.
  uint64_t get_host_bytes() const;
};

}  // namespace temper
