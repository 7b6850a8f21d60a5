#include "reference/sample.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "reference/checksum.h"
#include "reference/expectation.h"
#include "reference/sample_space.h"
#include "reference/views.h"

namespace temper::reference {
namespace {

// For each axis of a tensor, the selected indices in ascending order. Empty selects all.
using Selection = std::array<std::vector<int64_t>, kMaxRank>;

// Appends to `output` the part of `source` that `selection` selects from axis `axis` on.
void append_selection(std::span<const std::byte> source, const Extents& shape,
                      const Selection& selection, size_t axis, std::vector<std::byte>& output) {
  if (std::all_of(selection.begin() + static_cast<ptrdiff_t>(axis), selection.end(),
                  [](const auto& indices) { return indices.empty(); })) {
    output.insert(output.end(), source.begin(), source.end());
    return;
  }
  const std::vector<int64_t>& indices = selection[axis];
  const size_t stride = source.size() / shape[axis];
  for (int64_t index = 0; index < (indices.empty() ? shape[axis] : std::ssize(indices)); ++index) {
    const auto part = source.subspan((indices.empty() ? index : indices[index]) * stride, stride);
    if (axis + 1 == shape.size()) {
      output.insert(output.end(), part.begin(), part.end());
    } else {
      append_selection(part, shape, selection, axis + 1, output);
    }
  }
}

std::vector<std::byte> copy_selection(std::span<const std::byte> source, const Extents& shape,
                                      const Selection& selection) {
  std::vector<std::byte> output;
  if (!source.empty()) append_selection(source, shape, selection, 0, output);
  return output;
}

// Returns about `count` indices below `extent`, in runs: the last ones, the first ones, those at
// the edges of tiles of any power of two, and random ones.
std::vector<int64_t> draw_indices(Random& random, int64_t extent, int64_t count) {
  const int64_t run_length = std::max<int64_t>(count / 32, 1);
  std::vector<int64_t> indices;
  for (int64_t run = count > 1 ? 0 : random.next_in_range(0, 1); std::ssize(indices) < count;
       ++run) {
    int64_t first = random.next_in_range(0, extent - 1);
    if (run == 0) {
      first = extent;
    } else if (run == 2) {
      first = 0;
    } else if (run % 2 == 0) {
      const auto bit_count = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(first)));
      const int64_t shift =
          random.next_in_range(bit_count / 2, std::max<int64_t>(bit_count - 1, 0));
      first = (first >> shift << shift) - (run_length + random.next_in_range(0, 1)) / 2;
    }
    first = std::clamp<int64_t>(first, 0, extent - run_length);
    for (int64_t index = first; index < first + run_length; ++index) indices.push_back(index);
  }
  return indices;
}

// An element that a kernel did not write is poisoned with NaN.
std::optional<int64_t> find_first_non_finite(const TensorRef& output) {
  constexpr int64_t kChunkValueCount = 8192;
  const int64_t count = output.type.get_element_count();
  for (int64_t first = 0; first < count; first += kChunkValueCount) {
    const Array chunk = to_array(output, first, 1, std::min(kChunkValueCount, count - first));
    if (std::isfinite(chunk.sum())) continue;
    for (Index index = 0; index < chunk.size(); ++index) {
      if (!std::isfinite(chunk(index))) return first + index;
    }
  }
  return std::nullopt;
}

// Halves the longest axis of `space` until checking it fits `budget`.
SampleSpace shrink_to_budget(Op op, SampleSpace space, double budget) {
  while (estimate_check_cost(op, space) > budget) {
    const auto get_extent = [&](const SampleAxis& axis) {
      return space.output_shape[axis.output_axis];
    };
    const SampleAxis& longest = *std::ranges::max_element(space.axes, {}, get_extent);
    if (get_extent(longest) == 1) break;
    space = space.with_extent(longest, (get_extent(longest) + 1) / 2);
  }
  return space;
}

// The part of an operation that is checked.
class Sample {
 public:
  // The sample has the extents of `shrunk`, and in addition the output elements at `positions`.
  Sample(const SampleSpace& space, const SampleSpace& shrunk, std::span<const int64_t> positions,
         Random& random)
      : space_(space), sampled_space_(space), input_selections_(space.input_shapes.size()) {
    for (const SampleAxis& axis : space.axes) {
      const int64_t extent = space.output_shape[axis.output_axis];
      const int64_t count = shrunk.output_shape[axis.output_axis];
      if (count == extent) continue;
      std::vector<int64_t> indices = draw_indices(random, extent, count);
      for (const int64_t position : positions) {
        indices.push_back(unravel_index(position, space.output_shape)[axis.output_axis]);
      }
      std::ranges::sort(indices);
      indices.erase(std::ranges::unique(indices).begin(), indices.end());
      sampled_space_ = sampled_space_.with_extent(axis, std::ssize(indices));
      for (size_t input = 0; input < input_selections_.size(); ++input) {
        if (axis.input_axes[input]) input_selections_[input][*axis.input_axes[input]] = indices;
      }
      output_selection_[axis.output_axis] = std::move(indices);
    }
  }

  Verdict check(Operation operation, const TensorRef& output) const {
    std::vector<TensorRef> inputs(operation.inputs.begin(), operation.inputs.end());
    std::vector<std::vector<std::byte>> input_bytes(inputs.size());
    std::vector<Uncertainty> uncertainties(operation.uncertainties.size());
    std::vector<const Uncertainty*> uncertainty_pointers;
    for (size_t input = 0; input < inputs.size(); ++input) {
      const Extents& shape = sampled_space_.input_shapes[input];
      inputs[input].type.shape = restore_shape(operation.op, input, shape);
      if (shape != space_.input_shapes[input]) {
        inputs[input].bytes = input_bytes[input] = copy_input(input, inputs[input].bytes);
      }
      if (uncertainties.empty()) continue;
      uncertainties[input] = sample_uncertainty(input, *operation.uncertainties[input]);
      uncertainty_pointers.push_back(&uncertainties[input]);
    }
    operation.inputs = inputs;
    operation.uncertainties = uncertainty_pointers;
    const Tensor sampled_output{
        {output.type.element, restore_shape(operation.op, {}, sampled_space_.output_shape)},
        copy_selection(output.bytes, space_.output_shape, output_selection_)};
    Verdict verdict = check_output(operation, sampled_output);
    if (verdict.mismatch) translate_mismatch(output.type.shape, *verdict.mismatch);
    return verdict;
  }

 private:
  std::vector<std::byte> copy_input(size_t input, std::span<const std::byte> bytes) const {
    return copy_selection(bytes, space_.input_shapes[input], input_selections_[input]);
  }

  Uncertainty sample_uncertainty(size_t input, const Uncertainty& uncertainty) const {
    const std::vector<std::byte> bytes =
        copy_input(input, std::as_bytes(std::span(uncertainty.radius)));
    Uncertainty sampled{std::vector<double>(bytes.size() / sizeof(double)),
                        uncertainty.has_signed_zeros, uncertainty.accumulation_error};
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(sampled.radius)).begin());
    return sampled;
  }

  // Makes `mismatch` refer to the complete output, which has `shape`.
  void translate_mismatch(const Extents& shape, Mismatch& mismatch) const {
    const Extents index = unravel_index(mismatch.position, sampled_space_.output_shape);
    mismatch.position = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      const std::vector<int64_t>& indices = output_selection_[axis];
      mismatch.position = mismatch.position * space_.output_shape[axis] +
                          (indices.empty() ? index[axis] : indices[index[axis]]);
    }
    const std::string sampled_index = to_string(mismatch.index);
    mismatch.index = unravel_index(mismatch.position, shape);
    if (const size_t offset = mismatch.message.find(sampled_index); offset != std::string::npos) {
      mismatch.message.replace(offset, sampled_index.size(), to_string(mismatch.index));
    }
    mismatch.message +=
        fmt::format(", in a sample of {} values", sampled_space_.output_shape.get_product());
  }

  const SampleSpace& space_;
  SampleSpace sampled_space_;
  std::vector<Selection> input_selections_;
  Selection output_selection_;
};

// Returns false for most nodes, more quickly than an estimate of their cost would.
bool may_need_sample(const Operation& operation, const TensorRef& output) {
  constexpr size_t kMinBytes = 4096;
  if (is_view(operation.op) || output.bytes.empty()) return false;
  const auto is_large = [](const TensorRef& tensor) { return tensor.bytes.size() >= kMinBytes; };
  return (is_large(output) || std::ranges::any_of(operation.inputs, is_large)) &&
         output.type == get_result_type(operation) &&
         output.bytes.size() == output.type.get_size_bytes();
}

}  // namespace

Verdict check_sample(const Operation& operation, const TensorRef& output,
                     const SampleOptions& options) {
  if (options.budget == 0 || !may_need_sample(operation, output)) {
    return check_output(operation, output);
  }
  const SampleSpace space = make_sample_space(operation, output.type);
  const auto budget = static_cast<double>(options.budget);
  if (space.axes.empty() || estimate_check_cost(operation.op, space) <= budget) {
    return check_output(operation, output);
  }

  Random random(options.seed, "sample");
  ChecksumResult suspects;
  if (operation.op == Op::dot || operation.op == Op::linear) {
    suspects = find_suspect_elements(operation, output, random);
  }
  if (const auto position = find_first_non_finite(output)) suspects.positions.push_back(*position);
  const Sample sample(space, shrink_to_budget(operation.op, space, budget), suspects.positions,
                      random);
  Verdict verdict = sample.check(operation, output);
  ComparisonStats& stats = verdict.stats;
  // An input outside the sample can leave the entire result unspecified.
  if (!verdict.passed() && is_unspecified(operation)) {
    verdict.mismatch.reset();
    stats = {.element_count = stats.element_count, .vacuous_count = stats.element_count};
  }
  stats.unsampled_count = output.type.get_element_count() - stats.element_count;
  stats.checksummed_count = std::max<int64_t>(suspects.covered_count - stats.element_count, 0);
  return verdict;
}

}  // namespace temper::reference
