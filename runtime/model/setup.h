// A model's spec, options and devices, validated against one another before anything is loaded.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/model/model_graph.h"
#include "runtime/schedule/scheduler.h"

namespace temper {

struct ModelOptions {
  static constexpr int64_t kDefaultContextLength = 4096;

  // Maximum tokens in a sequence. By default kDefaultContextLength, or the model's own if that is
  // shorter.
  std::optional<int64_t> context_length;
  int64_t sequence_count = 1;
  // Maximum tokens in one pass. Raised to the sequence count, and for an encoder to the context
  // length. By default 512 with GPUs, and 256 without: the CPU is as fast with half the working
  // memory. With experts it is 512 there too, since each expert gets only a fraction of the tokens.
  std::optional<int64_t> batch_size;
  // Maximum rows of logits from one pass. Raised to the sequence count.
  int64_t logit_row_count = 1;
  ElementType cache_type = ElementType::f16;  // A float type or q8_0.
  int64_t page_size = 32;
  // Maximum number of trailing layers on GPUs. If that is all layers, the output goes to a GPU too.
  std::optional<int64_t> gpu_layer_count;
  // Maximum number of trailing layers whose experts are on GPUs. The other layers' experts stay on
  // the host, as do all that do not fit.
  std::optional<int64_t> gpu_expert_layer_count;
  // Reduces the time to the first token: the CPU starts on the mapped file and packs the weights
  // between its first passes, which are slower. Results are identical. The file must not change
  // meanwhile.
  bool lazy_packing = false;
  // Bytes of host memory that the model may use. By default what the host has available when the
  // model is planned.
  std::optional<uint64_t> host_memory_limit;
};

// Returns how many bytes a model with `options` may allocate on `host`, the CPU device.
uint64_t get_host_memory_limit(const Device& host, const ModelOptions& options);

struct ModelSetup {
  // `all_devices` are ordered as for Scheduler and must outlive this object; `file` need not.
  ModelSetup(const ModelFile& file, std::span<Device* const> all_devices,
             const ModelOptions& options);

  ModelGraph make_graph(const Placement& placement, const BatchShape& shape) const {
    return build_graph(spec, cache, placement, shape);
  }

  ModelSpec spec;
  CacheLayout cache;
  int64_t logit_row_count;
  // The requested maximums. The second is 0 for a dense model.
  int64_t gpu_layer_count;
  int64_t gpu_expert_layer_count = 0;
  bool lazy_packing;
  // The batch shapes that need the most memory. The first reads every tensor of the model.
  std::vector<BatchShape> worst_case_shapes;
  std::vector<Device*> devices;
  Scheduler scheduler;
  uint64_t host_memory_limit = 0;
};

}  // namespace temper
