#include "runtime/schedule/executor.h"

#include <boost/unordered/unordered_flat_map.hpp>

#include "runtime/base/error.h"
#include "runtime/graph/fusion.h"

namespace temper {
namespace {

// A value made of this byte is a NaN in every float type.
constexpr std::byte kPoison{0xff};

class Executor {
 public:
  Executor(const Plan& plan, const ResolvedBindings& bindings, RunResources& resources,
           const RunOptions& options)
      : plan_(plan), bindings_(bindings), resources_(resources), options_(options) {}

  void run() {
    if (options_.poison && !options_.trace) poison_arenas();
    for (StepIndex step = 0; step < plan_.steps.size(); ++step) {
      if (options_.stop.stop_requested()) {
        fail(ErrorCode::cancelled, "the run was cancelled after {} of {} steps", step,
             plan_.steps.size());
      }
      try {
        if (options_.trace) {
          run_traced_step(step);
        } else {
          enqueue(step);
          if (options_.poison) poison_dead_buffers(step);
        }
      } catch (const Error& error) {
        // Asynchronous work can fail at any later step, so without tracing the node is only an
        // upper bound.
        fail(error.code(), "{} (at {} node {})", error.what(),
             options_.trace ? "the step of" : "or before",
             plan_.names.describe(plan_.steps[step].node));
      }
      if (options_.trace) report_traced_nodes(step);
    }
  }

 private:
  DevicePointer get_address(BufferIndex index) const {
    const Buffer& buffer = plan_.buffers[index];
    if (buffer.is_persistent()) return bindings_.get_persistent_tensor(buffer.node).get_memory();
    if (options_.trace) return traced_allocations_.at(index).get();
    return buffer.is_in_arena() ? resources_.get_arena(buffer.device) + buffer.offset : nullptr;
  }

  void enqueue(StepIndex index) {
    const Step& step = plan_.steps[index];
    const auto operands = plan_.get_operands(index);
    Stream& stream = resources_.get_stream(step.stream);
    switch (step.kind) {
      case StepKind::launch: launch(stream, plan_.launches[step.detail], operands); break;
      case StepKind::fused_launch: launch_fused(stream, index); break;
      case StepKind::wait: stream.wait_for(resources_.get_stream(step.detail)); break;
      case StepKind::copy: copy(stream, operands[0], operands[1]); break;
      case StepKind::upload:
        if (const uint64_t bytes = plan_.buffers[operands[0]].bytes; bytes > 0) {
          stream.upload(get_address(operands[0]), bindings_.get_input(step.node), bytes);
        }
        break;
      case StepKind::download:
        download(stream, bindings_.get_output(step.node), operands[0]);
        break;
    }
  }

  void launch(Stream& stream, const Launch& launch, std::span<const BufferIndex> operands) {
    if (!launch.kernel) return;
    const size_t count = launch.request.inputs.size();
    Operands resolved = resolve_operands(launch, operands.first(count), operands[count], 0);
    if (operands.size() > count + 1) resolved.workspace = get_address(operands.back());
    stream.launch(*launch.kernel, resolved);
  }

  void launch_fused(Stream& stream, StepIndex step) {
    const Launch& first = plan_.get_launches(step).front();
    DevicePointer workspace =
        first.get_workspace_bytes() > 0 ? get_address(plan_.get_operands(step).back()) : nullptr;
    size_t node_count = 0;
    plan_.for_each_node(step, [&](const Launch& launch, auto inputs, BufferIndex output) {
      fused_operands_[node_count] = resolve_operands(launch, inputs, output, node_count);
      fused_operands_[node_count++].workspace = workspace;
    });
    stream.launch_fused(*first.kernel, std::span(fused_operands_).first(node_count));
  }

  // Returns the operands, without the workspace, of node `node_index` of a step.
  Operands resolve_operands(const Launch& launch, std::span<const BufferIndex> inputs,
                            BufferIndex output, size_t node_index) {
    std::array<DevicePointer, kMaxArity>& addresses = input_addresses_[node_index];
    Operands operands{{addresses.data(), inputs.size()}, get_address(output)};
    for (size_t position = 0; position < inputs.size(); ++position) {
      const Layout& layout = launch.request.inputs[position];
      addresses[position] = get_address(inputs[position]);
      if (layout.offset != 0) addresses[position] += layout.get_offset_bytes();
      const Buffer& buffer = plan_.buffers[inputs[position]];
      if (launch.request.reads_packed_weights && buffer.is_persistent()) {
        const PersistentTensor& tensor = bindings_.get_persistent_tensor(buffer.node);
        if (!tensor.is_packed()) operands.deferred_packing = tensor.get_deferred_packing();
      }
    }
    return operands;
  }

  void copy(Stream& stream, BufferIndex source, BufferIndex destination) {
    const Buffer& from = plan_.buffers[source];
    if (from.device == kHost) {
      stream.upload(get_address(destination), get_address(source), from.bytes);
    } else if (plan_.buffers[destination].device == kHost) {
      stream.download(get_address(destination), get_address(source), from.bytes);
    } else {
      stream.copy_from_peer(get_address(destination), resources_.get_device(from.device),
                            get_address(source), from.bytes);
    }
  }

  void download(Stream& stream, std::byte* to, BufferIndex from) {
    const uint64_t bytes = plan_.buffers[from].bytes;
    if (to != nullptr && bytes > 0) stream.download(to, get_address(from), bytes);
  }

  void poison(DeviceIndex device, DevicePointer memory, uint64_t bytes) {
    if (bytes > 0) resources_.get_stream(get_compute_stream(device)).fill(memory, kPoison, bytes);
  }

  void poison_arenas() {
    for (DeviceIndex device = 0; device < plan_.footprints.size(); ++device) {
      poison(device, resources_.get_arena(device), plan_.footprints[device].arena_bytes);
    }
  }

  void poison_dead_buffers(StepIndex step) {
    const auto operands = plan_.get_operands(step);
    for (const BufferIndex operand : operands) {
      const Buffer& buffer = plan_.buffers[operand];
      if (buffer.last_step != step || !buffer.is_in_arena()) continue;
      const bool is_overwritten = plan_.steps[step].kind == StepKind::launch &&
                                  plan_.buffers[get_output_buffer(step)].bytes > 0 &&
                                  plan_.buffers[get_output_buffer(step)].offset == buffer.offset;
      if (!is_overwritten) poison(buffer.device, get_address(operand), buffer.bytes);
    }
  }

  BufferIndex get_output_buffer(StepIndex step) const {
    return plan_.get_operands(step)[plan_.launches[plan_.steps[step].detail].request.inputs.size()];
  }

  // Runs `step` synchronously, allocating and freeing each of its buffers separately.
  void run_traced_step(StepIndex step) {
    const auto operands = plan_.get_operands(step);
    for (const BufferIndex operand : operands) {
      const Buffer& buffer = plan_.buffers[operand];
      if (buffer.first_step != step || buffer.is_persistent()) continue;
      traced_allocations_.try_emplace(operand, resources_.get_device(buffer.device), buffer.bytes);
      if (options_.poison) {
        poison(buffer.device, get_address(operand), buffer.bytes);
        resources_.get_stream(get_compute_stream(buffer.device)).synchronize();
      }
    }
    enqueue(step);
    Stream& stream = resources_.get_stream(plan_.steps[step].stream);
    traced_values_.resize(plan_.get_launches(step).size());
    auto value = traced_values_.begin();
    plan_.for_each_node(step, [&](const Launch&, auto, BufferIndex output) {
      value->resize(plan_.buffers[output].bytes);
      download(stream, (value++)->data(), output);
    });
    stream.synchronize();
    for (const BufferIndex operand : operands) {
      if (plan_.buffers[operand].last_step == step) traced_allocations_.erase(operand);
    }
  }

  void report_traced_nodes(StepIndex step) {
    const std::span<const Launch> launches = plan_.get_launches(step);
    const bool is_fused = plan_.steps[step].kind == StepKind::fused_launch;
    for (size_t index = 0; index < launches.size(); ++index) {
      const NodeId node =
          is_fused ? plan_.fused_nodes[fused_node_count_++] : plan_.steps[step].node;
      options_.trace({node, launches[index], traced_values_[index]});
    }
  }

  const Plan& plan_;
  const ResolvedBindings& bindings_;
  RunResources& resources_;
  const RunOptions& options_;
  // By node of the current step:
  std::array<std::array<DevicePointer, kMaxArity>, kMaxFusedNodeCount> input_addresses_{};
  std::array<Operands, kMaxFusedNodeCount> fused_operands_{};
  // Used only by a traced run:
  boost::unordered_flat_map<BufferIndex, DeviceMemory> traced_allocations_;
  std::vector<std::vector<std::byte>> traced_values_;  // By node of the current step.
  size_t fused_node_count_ = 0;                        // Reported so far.
};

}  // namespace

void execute_plan(const Plan& plan, const ResolvedBindings& bindings, RunResources& resources,
                  const RunOptions& options) {
  // The executor owns memory that queued work may use, so it must outlive the synchronization.
  Executor executor(plan, bindings, resources, options);
  try {
    executor.run();
  } catch (...) {
    resources.synchronize_all();
    throw;
  }
  if (const std::exception_ptr failure = resources.synchronize_all())
    std::rethrow_exception(failure);
}

}  // namespace temper
