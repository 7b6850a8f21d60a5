// A model's persistent tensors on the devices of one placement, and its cached execution plans.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>

#include "runtime/model/placement.h"

namespace temper {

// The graph, plan and bindings for one batch shape. Only inputs and outputs change between runs.
struct Pass {
  BatchShape shape;
  ModelGraph graph;
  std::shared_ptr<const Plan> plan;
  Bindings bindings;
};

// Reads and validates a parameter `leaf`, or allocates a cache `leaf`, on `device`. If `address` is
// not null, the tensor uses that memory.
PersistentTensor load_state(const Leaf& leaf, Device& device, DevicePointer address = nullptr);

class LoadedModel {
 public:
  // Reads and validates the weights, packs those that are not packed lazily, and reserves memory
  // for the worst-case batch shapes. `setup` must outlive this object.
  LoadedModel(ModelSetup& setup, Placement placement);

  const Placement& get_placement() const { return placement_; }

  // Returns the pass for `shape`, from an LRU cache. The reference is valid until the next call.
  Pass& get_pass(const BatchShape& shape);

  // Like get_pass(), but the pass fits in the GPU memory that was reserved at load. Offsets are
  // assigned by a heuristic, so a smaller batch can need a larger arena; the pass then has the
  // smallest worst-case shape that contains `shape`, and the caller pads its inputs.
  Pass& get_reserved_pass(const BatchShape& shape);
  // Returns whether the pass for `shape` needs no more GPU memory than was reserved at load.
  bool fits_reserved_memory(const BatchShape& shape);

  bool is_packed() const { return unpacked_.empty(); }
  // Packs the next chunk of the unpacked weights: about 1/16 of their initial size.
  void pack_next_chunk();

 private:
  struct UnpackedMatrix {
    PersistentTensor* matrix;
    SharedBytes rows;
  };

  void load_matrix(const Leaf& leaf, Device& device, DevicePointer address);

  ModelSetup& setup_;
  Placement placement_;
  // Contains the host's persistent tensors, grouped by Leaf::Kind, in order of use. Thus small
  // tensors also get huge pages, a matrix's pages are not committed until it is packed, and a
  // prefetch beyond the end of one matrix reaches the next.
  DeviceMemory host_memory_;
  std::map<std::string, PersistentTensor, std::less<>> tensors_;
  std::list<UnpackedMatrix> unpacked_;
  uint64_t chunk_bytes_ = 0;
  std::vector<uint64_t> reserved_arena_bytes_;  // By device.
  std::list<Pass> passes_;                      // The most recently used first.
};

}  // namespace temper
