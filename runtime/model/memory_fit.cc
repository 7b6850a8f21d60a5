#include "runtime/model/memory_fit.h"

#include <algorithm>

#include "runtime/base/error.h"

namespace temper {
namespace {

// In ascending order of preference.
enum class Fit : uint8_t { none, with_cpu_layers, complete };

Fit evaluate_fit(const ModelFile& file, std::span<Device* const> devices,
                 const ModelOptions& options) {
  try {
    return plan_memory(file, devices, options).is_offload_complete ? Fit::complete
                                                                   : Fit::with_cpu_layers;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory && error.code() != ErrorCode::limit_exceeded) {
      throw;
    }
    return Fit::none;
  }
}

// Bisects for the largest value from `low` to `high` - 1 that `is_acceptable`, to within `step`.
// `low` is assumed to be acceptable.
template <class Predicate>
int64_t find_largest(int64_t low, int64_t high, int64_t step, const Predicate& is_acceptable) {
  while (high - low > step) {
    const int64_t middle = low + std::max<int64_t>(1, (high - low) / 2 / step) * step;
    (is_acceptable(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace

ModelOptions fit_options_to_memory(const ModelFile& file, std::span<Device* const> devices,
                                   ModelOptions options) {
  const Fit requested_fit = evaluate_fit(file, devices, options);
  if (requested_fit == Fit::complete) return options;
  ModelOptions reduced = options;
  reduced.sequence_count = 1;
  const Fit best_fit = evaluate_fit(file, devices, reduced);
  if (requested_fit != Fit::none && requested_fit >= best_fit) return options;

  // A cache that is sized to the free memory leaves an eighth of it to other processes.
  reduced.host_memory_limit = get_host_memory_limit(*devices[kHost], options) / 8 * 7;
  if (best_fit != Fit::none) {
    options.sequence_count = find_largest(1, options.sequence_count, 1, [&](int64_t count) {
      reduced.sequence_count = count;
      return evaluate_fit(file, devices, reduced) >= best_fit;
    });
    return options;
  }

  constexpr int64_t kMinLength = ModelOptions::kDefaultContextLength;
  constexpr int64_t kLengthStep = 1024;
  options.sequence_count = 1;
  if (options.context_length > kMinLength) {
    options.context_length =
        find_largest(kMinLength, *options.context_length, kLengthStep, [&](int64_t length) {
          reduced.context_length = length;
          return evaluate_fit(file, devices, reduced) != Fit::none;
        });
  }
  plan_memory(file, devices, options);  // Throws if even this does not fit.
  return options;
}

}  // namespace temper
