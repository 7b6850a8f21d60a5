#include "runtime/schedule/placement.h"

#include <algorithm>

#include "runtime/schedule/buffer_tracker.h"
#include "runtime/schedule/fusion_table.h"
#include "runtime/schedule/launch_table.h"
#include "runtime/schedule/step_writer.h"

namespace temper {
namespace {

class Placer {
 public:
  Placer(const PlanRequest& request, const Analysis& analysis, const PlacementPolicy& policy,
         NodeTable& table, PlacedGraph& result)
      : graph_(request.graph),
        devices_(request.devices),
        analysis_(analysis),
        policy_(policy),
        table_(table),
        plan_(result.plan),
        peak_unpinned_bytes_(result.peak_unpinned_bytes),
        launches_(request, analysis, plan_),
        matcher_(request, analysis),
        fusions_(request, analysis, table, launches_, plan_),
        buffers_(devices_, table, plan_),
        steps_(plan_),
        type_indices_(analysis.layouts.size(), kNoType) {
    for (const NodeSignature& signature : analysis.signatures)
      bytes_.push_back(analysis.layouts[signature.layout_index].get_size_bytes());
  }

  void run() {
    count_reads();
    for (size_t position = 0; position < analysis_.order.size();) position = place_step(position);
    launches_.remove_unused();
    sort_by_node(plan_.inputs);
    sort_by_node(plan_.outputs);
    sort_by_node(plan_.persistent_tensors);
  }

 private:
  static constexpr uint32_t kNoType = UINT32_MAX;

  template <class Bindings>
  static void sort_by_node(Bindings& bindings) {
    if (!std::ranges::is_sorted(bindings, {}, &GraphBinding::node))
      std::ranges::sort(bindings, {}, &GraphBinding::node);
  }

  void count_reads() {
    table_.reset(graph_.size());
    size_t output_count = 0;
    for (const NodeId node : analysis_.order) {
      const NodeSignature& signature = analysis_.get_signature(node);
      output_count += signature.is_output ? 1 : 0;
      if (signature.is_view) continue;
      for (const NodeId input : graph_.get_inputs(node))
        ++table_[analysis_.get_owner(input)].remaining_read_count;
    }
    // Enough for one device, with a margin for copies. Untouched pages use no physical memory.
    const auto with_margin = [](size_t count) { return count + count / 4; };
    plan_.steps.reserve(with_margin(graph_.size() + output_count));
    plan_.operands.reserve(with_margin(graph_.size() + output_count + graph_.get_edge_count()));
    buffers_.reserve(with_margin(graph_.size()));
  }

  // Places the node at `position` of the order, with those that are fused with it. Returns the
  // position after them.
  size_t place_step(size_t position) {
    const NodeId node = analysis_.order[position];
    const NodeSignature& signature = analysis_.get_signature(node);
    if (signature.is_view || graph_.get_inputs(node).empty()) {
      place_leaf(node);
      return position + 1;
    }
    const DeviceIndex device = choose_device(node);
    if (matcher_.can_start_match(node)) {
      if (const auto end = try_fuse(position, device)) return *end;
    }
    emit_launch(node, device);
    if (signature.is_output) emit_download(node);
    return position + 1;
  }

  // Has no effect on any other node.
  void place_leaf(NodeId node) {
    if (!graph_.get_inputs(node).empty()) return;
    const NodeSignature& signature = analysis_.get_signature(node);
    if (signature.op == Op::input) {
      plan_.inputs.push_back(make_binding(node));
      if (is_uploaded_on_demand(node)) return;
      const Pin pin = graph_.get_node(node).device;
      emit_upload(node, pin == Pin::none ? kHost : resolve_pin(pin, devices_.size()));
    } else {
      const DeviceIndex owning_device = resolve_pin(graph_.get_node(node).device, devices_.size());
      plan_.persistent_tensors.push_back(
          {make_binding(node), signature.op,
           buffers_.add_persistent_tensor(node, owning_device, get_size_bytes(node))});
    }
    if (signature.is_output) emit_download(node);
  }

  // An unpinned input is uploaded to each device that reads it, just before the first read there.
  bool is_uploaded_on_demand(NodeId owner) const {
    const NodeSignature& signature = analysis_.get_signature(owner);
    return signature.op == Op::input && !signature.is_output &&
           graph_.get_node(owner).device == Pin::none;
  }

  DeviceIndex choose_device(NodeId node) {
    if (devices_.size() == 1) return kHost;
    if (const auto required = matcher_.find_required_device(node)) return *required;

    DeviceIndex gpu = get_preferred_gpu(node);
    for (size_t attempt = 1; attempt < devices_.size(); ++attempt) {
      if (try_reserve_memory(node, gpu)) return latest_gpu_ = gpu;
      gpu = gpu + 1 == devices_.size() ? 1 : gpu + 1;
    }
    return kHost;
  }

  DeviceIndex get_preferred_gpu(NodeId node) const {
    BufferIndex newest = 0;
    DeviceIndex gpu = latest_gpu_;
    for (const NodeId input : graph_.get_inputs(node)) {
      const BufferIndex buffer = table_[analysis_.get_owner(input)].buffer;
      if (buffer != kNoBuffer && buffer >= newest && plan_.buffers[buffer].device != kHost) {
        newest = buffer;
        gpu = plan_.buffers[buffer].device;
      }
    }
    return gpu;
  }

  // Returns whether `node`, with its inputs and workspace, fits within the memory limit of `gpu`.
  bool try_reserve_memory(NodeId node, DeviceIndex gpu) {
    const uint64_t memory_limit = policy_.memory_limits[gpu];
    const auto inputs = graph_.get_inputs(node);
    std::array<NodeId, kMaxArity> storage{};
    const std::span owners = std::span(storage).first(inputs.size());
    std::ranges::transform(inputs, owners.begin(),
                           [&](NodeId input) { return analysis_.get_owner(input); });
    uint64_t required = buffers_.get_live_bytes(gpu);
    for (auto owner = owners.begin(); owner != owners.end(); ++owner) {
      if (std::find(owners.begin(), owner, *owner) == owner &&
          buffers_.find_buffer(*owner, gpu) == kNoBuffer) {
        required = add_saturating(required, buffers_.get_aligned_size(get_size_bytes(*owner), gpu));
      }
    }
    // Checked before kernel selection, which is far more expensive.
    if (memory_limit == 0 || required > memory_limit) return false;

    const Launch& launch = plan_.launches[launches_.get_launch_index(node, gpu)];
    required =
        add_saturating(required, buffers_.get_aligned_size(launch.get_workspace_bytes(), gpu));
    bool is_in_place = false;
    for (size_t position = 0; position < owners.size(); ++position) {
      const NodeId owner = owners[position];
      is_in_place |= (launch.overwritable_input_mask >> position & 1) != 0 &&
                     get_size_bytes(owner) == get_size_bytes(node) &&
                     table_[owner].remaining_read_count == std::ranges::count(owners, owner);
    }
    if (!is_in_place)
      required = add_saturating(required, buffers_.get_aligned_size(get_size_bytes(node), gpu));
    if (required > memory_limit) return false;
    peak_unpinned_bytes_[gpu] = std::max(peak_unpinned_bytes_[gpu], required);
    return true;
  }

  void emit_launch(NodeId node, DeviceIndex device) {
    const auto inputs = graph_.get_inputs(node);
    std::array<BufferIndex, kMaxArity + 2> operands{};
    size_t count = 0;
    for (const NodeId input : inputs)
      operands[count++] = ensure_on_device(analysis_.get_owner(input), device);
    const bool writes_cache = analysis_.get_owner(node) != node;
    operands[count++] =
        writes_cache ? operands[0] : buffers_.add_buffer(node, device, get_size_bytes(node));

    const uint32_t index = launches_.get_launch_index(node, device);
    Launch& launch = plan_.launches[index];
    ++launch.node_count;
    if (launch.get_workspace_bytes() > 0) {
      operands[count++] = buffers_.add_scratch(node, device, launch.get_workspace_bytes());
    }
    steps_.append(StepKind::launch, get_compute_stream(device), node, {operands.data(), count},
                  index);
    release_inputs(node);
  }

  void release_inputs(NodeId node) {
    for (const NodeId input : graph_.get_inputs(node)) {
      const NodeId owner = analysis_.get_owner(input);
      if (--table_[owner].remaining_read_count == 0) buffers_.release_value(owner);
    }
  }

  // Emits one launch for the nodes from `position` on, if `device` has a fused kernel and the
  // memory for them. Returns the position after them.
  std::optional<size_t> try_fuse(size_t position, DeviceIndex device) {
    const FusionMatch& match = matcher_.find_match(position, device);
    if (match.size() < 2) return std::nullopt;
    const std::optional<uint32_t> index = fusions_.find_launch_index(match, device);
    if (!index) return std::nullopt;
    const FusedLaunch& launch = plan_.fused_launches[*index];
    const std::span nodes(match.data(), launch.nodes.size());
    if (device != kHost && !try_reserve_fused_memory(nodes, launch, device)) return std::nullopt;

    for (; position < nodes.back().position; ++position) place_leaf(analysis_.order[position]);
    emit_fused_launch(nodes, *index, device);
    return position + 1;
  }

  // Like try_reserve_memory(), for a fused launch. One whose nodes are all pinned always fits.
  bool try_reserve_fused_memory(std::span<const MatchedNode> nodes, const FusedLaunch& launch,
                                DeviceIndex gpu) {
    if (std::ranges::all_of(nodes, [&](const MatchedNode& matched) {
          return matcher_.find_required_device(matched.node).has_value();
        })) {
      return true;
    }
    uint64_t required = buffers_.get_live_bytes(gpu);
    const auto add_bytes = [&](uint64_t bytes) {
      required = add_saturating(required, buffers_.get_aligned_size(bytes, gpu));
    };
    add_bytes(launch.nodes.front().get_workspace_bytes());
    boost::container::static_vector<NodeId, kMaxFusedNodeCount*(kMaxArity + 1)> counted;
    for (size_t index = 0; index < nodes.size(); ++index) {
      const NodeId node = nodes[index].node;
      const auto colocated_input = find_colocated_input(graph_, node);
      const auto inputs = graph_.get_inputs(node);
      if (colocated_input) counted.push_back(analysis_.get_owner(inputs[*colocated_input]));
      for (const NodeId input : inputs) {
        const NodeId owner = analysis_.get_owner(input);
        if (std::ranges::find(counted, owner) != counted.end()) continue;
        counted.push_back(owner);
        if (buffers_.find_buffer(owner, gpu) == kNoBuffer) add_bytes(get_size_bytes(owner));
      }
      counted.push_back(node);
      if (launch.is_stored(index) && analysis_.get_owner(node) == node) {
        add_bytes(get_size_bytes(node));
      }
    }
    if (required > policy_.memory_limits[gpu]) return false;
    peak_unpinned_bytes_[gpu] = std::max(peak_unpinned_bytes_[gpu], required);
    return true;
  }

  void emit_fused_launch(std::span<const MatchedNode> nodes, uint32_t index, DeviceIndex device) {
    FusedLaunch& launch = plan_.fused_launches[index];
    fused_operands_.clear();
    for (size_t member = 0; member < nodes.size(); ++member) {
      const NodeId node = nodes[member].node;
      const size_t first_operand = fused_operands_.size();
      for (const NodeId input : graph_.get_inputs(node)) {
        fused_operands_.push_back(ensure_on_device(analysis_.get_owner(input), device));
      }
      const bool writes_cache = analysis_.get_owner(node) != node;
      const BufferIndex output = writes_cache
                                     ? fused_operands_[first_operand]
                                     : buffers_.add_buffer(node, device, get_size_bytes(node));
      if (!launch.is_stored(member)) plan_.buffers[output].offset = Buffer::kUnstored;
      fused_operands_.push_back(output);
      plan_.fused_nodes.push_back(node);
      ++launch.nodes[member].node_count;
    }
    const NodeId last_node = nodes.back().node;
    if (const size_t bytes = launch.nodes.front().get_workspace_bytes(); bytes > 0) {
      fused_operands_.push_back(buffers_.add_scratch(last_node, device, bytes));
    }
    steps_.append(StepKind::fused_launch, get_compute_stream(device), last_node, fused_operands_,
                  index);
    for (const MatchedNode& matched : nodes) {
      if (analysis_.get_signature(matched.node).is_output) emit_download(matched.node);
    }
    for (const MatchedNode& matched : nodes) release_inputs(matched.node);
  }

  // Returns the buffer with the value of `owner` on `device`, emitting transfers if there is none.
  BufferIndex ensure_on_device(NodeId owner, DeviceIndex device) {
    if (const BufferIndex found = buffers_.find_buffer(owner, device); found != kNoBuffer)
      return found;
    if (is_uploaded_on_demand(owner)) return emit_upload(owner, device);
    if (get_size_bytes(owner) == 0) return buffers_.add_buffer(owner, device, 0);
    BufferIndex source = table_[owner].buffer;
    const DeviceIndex from = plan_.buffers[source].device;
    if (from != kHost && device != kHost && !devices_[device]->can_copy_from(*devices_[from])) {
      const BufferIndex staged = buffers_.find_buffer(owner, kHost);
      source = staged != kNoBuffer ? staged : emit_copy(owner, source, kHost);
    }
    return emit_copy(owner, source, device);
  }

  BufferIndex emit_copy(NodeId owner, BufferIndex source, DeviceIndex device) {
    const BufferIndex destination = buffers_.add_buffer(owner, device, get_size_bytes(owner));
    steps_.append_copy(source, destination, policy_.overlap_copies);
    return destination;
  }

  BufferIndex emit_upload(NodeId input, DeviceIndex device) {
    const BufferIndex buffer = buffers_.add_buffer(input, device, get_size_bytes(input));
    steps_.append(StepKind::upload, get_compute_stream(device), input, {&buffer, 1});
    return buffer;
  }

  void emit_download(NodeId output) {
    plan_.outputs.push_back(make_binding(output));
    const NodeId owner = analysis_.get_owner(output);
    const BufferIndex buffer = table_[owner].buffer;
    steps_.append(StepKind::download, get_compute_stream(plan_.buffers[buffer].device), output,
                  {&buffer, 1});
    if (owner == output && table_[owner].remaining_read_count == 0) buffers_.release_value(owner);
  }

  GraphBinding make_binding(NodeId node) {
    uint32_t& type = type_indices_[analysis_.get_signature(node).layout_index];
    if (type == kNoType) {
      type = static_cast<uint32_t>(plan_.types.size());
      plan_.types.push_back({analysis_.get_layout(node).element, analysis_.get_layout(node).shape});
    }
    return {node, type};
  }

  uint64_t get_size_bytes(NodeId node) const {
    return bytes_[analysis_.signature_index_by_node[to_index(node)]];
  }

  const Graph& graph_;
  std::span<Device* const> devices_;
  const Analysis& analysis_;
  const PlacementPolicy& policy_;
  NodeTable& table_;
  Plan& plan_;
  std::vector<uint64_t>& peak_unpinned_bytes_;
  LaunchTable launches_;
  FusionMatcher matcher_;
  FusionTable fusions_;
  BufferTracker buffers_;
  StepWriter steps_;
  std::vector<uint64_t> bytes_;         // By signature.
  std::vector<uint32_t> type_indices_;  // By layout.
  std::vector<BufferIndex> fused_operands_;
  DeviceIndex latest_gpu_ = 1;
};

}  // namespace

PlacedGraph place_and_split(const PlanRequest& request, const Analysis& analysis,
                            const PlacementPolicy& policy, NodeTable& table) {
  PlacedGraph result{Plan{.node_count = request.graph.size()},
                     std::vector<uint64_t>(request.devices.size())};
  Placer(request, analysis, policy, table, result).run();
  return result;
}

}  // namespace temper
