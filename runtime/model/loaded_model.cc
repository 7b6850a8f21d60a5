#include "runtime/model/loaded_model.h"

#include <algorithm>
#include <utility>

#include "runtime/base/arithmetic.h"
#include "runtime/base/units.h"
#include "runtime/model/parameter.h"
#include "runtime/quantize/quantize.h"

namespace temper {
namespace {

// Decoding has one shape for each sequence count, and prompts add a few more.
constexpr size_t kMaxCachedPasses = 64;
// Cancellation and new requests are noticed between chunks.
constexpr uint64_t kPackingChunkCount = 16;
// Bounds how much of a mapped matrix is in memory twice.
constexpr uint64_t kMaxPackBytes = 4 * kMiB;

}  // namespace

PersistentTensor load_state(const Leaf& leaf, Device& device, DevicePointer address) {
  PersistentTensor state = PersistentTensor::create_state(device, leaf.type, address);
  if (leaf.kind == Leaf::Kind::parameter) {
    std::vector<float> values = leaf.source != nullptr
                                    ? read_parameter(*leaf.source)
                                    : std::vector<float>(leaf.type.get_element_count());
    for (float& value : values) value += leaf.offset;
    state.write(std::as_bytes(std::span(values)));
  }
  return state;
}

LoadedModel::LoadedModel(ModelSetup& setup, Placement placement)
    : setup_(setup), placement_(std::move(placement)) {
  ModelGraph graph = setup.make_graph(placement_, setup.worst_case_shapes.front());
  Device& host = *setup.devices[kHost];
  const auto get_owning_device = [&](const Leaf& leaf) -> Device& {
    return setup.scheduler.get_owning_device(graph.graph.get_node(leaf.node).device);
  };
  std::map<NodeId, uint64_t> offsets;
  uint64_t host_bytes = 0;
  std::ranges::stable_sort(graph.leaves, {}, &Leaf::kind);
  for (const Leaf& leaf : graph.leaves) {
    if (&get_owning_device(leaf) != &host) continue;
    offsets[leaf.node] = std::exchange(host_bytes, host_bytes + get_allocation_size(host, leaf));
  }
  host_memory_ = DeviceMemory(host, host_bytes);

  // An unmapped tensor is in memory twice while it is packed. Loading the largest first keeps that
  // peak below the size of the loaded model.
  std::ranges::stable_sort(graph.leaves, std::greater(),
                           [](const Leaf& leaf) { return leaf.type.get_size_bytes(); });
  for (const Leaf& leaf : graph.leaves) {
    Device& device = get_owning_device(leaf);
    std::byte* address = &device == &host ? host_memory_.get() + offsets[leaf.node] : nullptr;
    if (leaf.kind == Leaf::Kind::matrix) {
      load_matrix(leaf, device, address);
    } else {
      tensors_.emplace(leaf.name, load_state(leaf, device, address));
    }
  }
  // Packing in address order avoids committing a huge page long before it is filled.
  unpacked_.sort([](const UnpackedMatrix& left, const UnpackedMatrix& right) {
    return left.matrix->get_memory() < right.matrix->get_memory();
  });
  reserved_arena_bytes_.resize(setup.devices.size());
  for (const BatchShape& shape : setup.worst_case_shapes) {
    const Plan& plan = *get_pass(shape).plan;
    setup.scheduler.reserve(plan);
    for (size_t device = 0; device < plan.footprints.size(); ++device) {
      reserved_arena_bytes_[device] =
          std::max(reserved_arena_bytes_[device], plan.footprints[device].arena_bytes);
    }
  }
}

void LoadedModel::load_matrix(const Leaf& leaf, Device& device, DevicePointer address) {
  SharedBytes rows = leaf.source->read();
  const bool is_lazy = setup_.lazy_packing && rows.is_mapped && &device == setup_.devices[kHost];
  const auto make =
      is_lazy ? PersistentTensor::create_unpacked_weights : PersistentTensor::create_weights;
  PersistentTensor& matrix =
      tensors_.emplace(leaf.name, make(device, leaf.type, rows.span, address)).first->second;
  // Validated after packing, so that the packer's threads fault in the pages in parallel.
  require_finite(*leaf.source, rows);
  if (matrix.is_packed()) return;
  chunk_bytes_ += divide_rounding_up<uint64_t>(rows.span.size(), kPackingChunkCount);
  unpacked_.push_back({&matrix, std::move(rows)});
}

void LoadedModel::pack_next_chunk() {
  for (uint64_t packed_bytes = 0; packed_bytes < chunk_bytes_ && !unpacked_.empty();) {
    const auto& [matrix, rows] = unpacked_.front();
    const uint64_t row_bytes =
        TensorType{matrix->get_type().element, {matrix->get_type().shape.back()}}.get_size_bytes();
    const uint64_t requested_bytes = std::min(kMaxPackBytes, chunk_bytes_ - packed_bytes);
    const auto source =
        matrix->pack_rows(static_cast<int64_t>(divide_rounding_up(requested_bytes, row_bytes)));
    release_pages(source);
    packed_bytes += source.size();
    if (matrix->is_packed()) unpacked_.pop_front();
  }
}

Pass& LoadedModel::get_pass(const BatchShape& shape) {
  if (const auto cached = std::ranges::find(passes_, shape, &Pass::shape);
      cached != passes_.end()) {
    passes_.splice(passes_.begin(), passes_, cached);
    return passes_.front();
  }
  Pass pass{shape, setup_.make_graph(placement_, shape)};
  pass.plan = setup_.scheduler.plan(pass.graph.graph);
  for (const Leaf& leaf : pass.graph.leaves) {
    pass.bindings.persistent_tensors.push_back({leaf.node, &tensors_.at(leaf.name)});
  }
  if (passes_.size() == kMaxCachedPasses) passes_.pop_back();
  return passes_.emplace_front(std::move(pass));
}

bool LoadedModel::fits_reserved_memory(const BatchShape& shape) {
  const Pass& pass = get_pass(shape);
  bool fits = true;
  for (size_t device = 0; device < pass.plan->footprints.size(); ++device) {
    fits &= device == kHost ||
            pass.plan->footprints[device].arena_bytes <= reserved_arena_bytes_[device];
  }
  return fits;
}

Pass& LoadedModel::get_reserved_pass(const BatchShape& shape) {
  if (fits_reserved_memory(shape)) return get_pass(shape);
  std::optional<BatchShape> padded;
  for (const BatchShape& reserved : setup_.worst_case_shapes) {
    const bool contains_shape = reserved.output_kind == shape.output_kind &&
                                reserved.token_count >= shape.token_count &&
                                reserved.output_count >= shape.output_count;
    if (contains_shape && (!padded || reserved < *padded)) padded = reserved;
  }
  return get_pass(padded.value_or(shape));
}

}  // namespace temper
