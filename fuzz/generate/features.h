// What a generated case may contain. A target restricts this set to what it supports, and each case
// disables a random part of the rest, so that the remaining features are combined more often (swarm
// testing).
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/base/random.h"
#include "runtime/gpu/capability.h"
#include "runtime/graph/op.h"

namespace temper::fuzz {

enum class Feature : uint8_t {
  empty_extents,
  long_extents,      // Matmul and attention extents far above the size of the other tensors.
  long_ranges,       // Attention over as many positions as a real context has.
  production_sizes,  // Graphs with the extents of real models.
  broadcasts,
  strided_operands,
  extreme_values,        // Infinities, NaN, subnormals and extreme exponents.
  realistic_values,      // Large scores, large means, outliers, ties and finite masks.
  infinite_masks,        // Masks of -infinity before a softmax.
  out_of_range_indices,  // Ids, slots and ranges that are out of bounds.
  // Ops that protocol 1 had from the start get these only if a target declares them.
  integer_operands,  // Arithmetic on i32, and casts between i32 and other types.
  softcap,
  sinks,
  pins,
  repeats,
  extra_outputs,
  shuffled_nodes,
  gpus,
  tight_memory,
  misreporting_gpus,  // Incorrect device properties, and code compiled for an older architecture.
  stream_orders,
  gpu_thresholds,  // Scaled sizes for kernel selection. Only Temper itself has it.
  threads,         // Also the other CPU settings: instruction sets and unpacked weights.
  limits,
  faults,
  sequences,
  huge_graphs,
  fusion_patterns,
  models,  // Also samplers and tokenizers.
  malformed_graphs,
};
inline constexpr Feature kLastFeature = Feature::malformed_graphs;

// Everything is enabled initially. The op `input` and the type f32 cannot be disabled.
class Features {
 public:
  bool has(Feature feature) const { return !is_set(disabled_features_, feature); }
  bool has(Op op) const { return op == Op::input || !is_set(disabled_ops_, op); }
  bool has(ElementType type) const {
    return type == ElementType::f32 || !is_set(disabled_types_, type);
  }

  void disable(Feature feature) { disabled_features_ |= get_bit(feature); }
  void disable(Op op) { disabled_ops_ |= get_bit(op); }
  void disable(ElementType type) { disabled_types_ |= get_bit(type); }

  // Applies to tensors whose rank is drawn. At least 2.
  size_t max_rank = kMaxRank;
  gpu::Capability min_capability;  // Applies to simulated GPUs.

  // Returns the enabled members of `choices`.
  template <class Choices>
  auto filter_enabled(const Choices& choices) const {
    std::vector<std::remove_cvref_t<decltype(*std::begin(choices))>> enabled;
    for (const auto choice : choices) {
      if (has(choice)) enabled.push_back(choice);
    }
    return enabled;
  }

  // Returns the enabled ops.
  std::vector<Op> list_ops() const { return list_enabled(kLastOp); }
  // Returns the enabled element types.
  std::vector<ElementType> list_types() const { return list_enabled(ElementType::q8_activation); }

  // Keeps each enumerator up to `last` with `keep_probability` and disables the rest, except those
  // in `always_enabled`.
  template <class Enum>
  void disable_randomly(Random& random, Enum last, double keep_probability,
                        std::initializer_list<Enum> always_enabled = {}) {
    for (uint8_t index = 0; index <= static_cast<uint8_t>(last); ++index) {
      const auto value = static_cast<Enum>(index);
      if (!random.next_bool(keep_probability) && std::ranges::count(always_enabled, value) == 0)
        disable(value);
    }
  }

 private:
  template <class Enum>
  std::vector<Enum> list_enabled(Enum last) const {
    std::vector<Enum> enabled;
    for (uint8_t index = 0; index <= static_cast<uint8_t>(last); ++index) {
      if (has(Enum{index})) enabled.push_back(Enum{index});
    }
    return enabled;
  }

  template <class Enum>
  static uint64_t get_bit(Enum value) {
    return uint64_t{1} << static_cast<uint8_t>(value);
  }
  template <class Enum>
  static bool is_set(uint64_t bits, Enum value) {
    return (bits & get_bit(value)) != 0;
  }

  uint64_t disabled_features_ = 0;
  uint64_t disabled_ops_ = 0;
  uint64_t disabled_types_ = 0;
};

}  // namespace temper::fuzz
