#include "runtime/model/setup.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/machine.h"
#include "runtime/base/units.h"
#include "runtime/model/hyperparameters.h"

namespace temper {
namespace {

int64_t check_option(std::string_view name, int64_t value, int64_t min_value = 1) {
  if (value < min_value || value > Hyperparameters::kMaxCount) {
    fail(ErrorCode::invalid_argument, "{} is {}, and must be from {} to {}", name, value, min_value,
         Hyperparameters::kMaxCount);
  }
  return value;
}

int64_t choose_batch_size(const ModelConfig& config, std::span<Device* const> gpus) {
  if (gpus.empty()) return config.experts.count > 0 ? 512 : 256;
  // A GPU converts the weights for its tensor cores once in each pass. A larger batch shares that
  // cost, and needs more working memory.
  const auto is_large = [](const Device* gpu) { return gpu->get_available_memory() >= 32 * kGiB; };
  return std::ranges::all_of(gpus, is_large) ? 2048 : 512;
}

CacheLayout make_cache_layout(const ModelConfig& config, const ModelOptions& options,
                              std::span<Device* const> gpus) {
  CacheLimits limits{
      .sequence_count = check_option("the number of sequences", options.sequence_count),
      .context_length = check_option(
          "the context", options.context_length.value_or(
                             std::min(config.context_length, ModelOptions::kDefaultContextLength))),
      .batch_size = check_option("the batch size",
                                 options.batch_size.value_or(choose_batch_size(config, gpus))),
      .page_size = check_option("the page size", options.page_size),
  };
  if (config.is_encoder && limits.context_length > config.context_length) {
    fail(ErrorCode::invalid_argument, "the context is {}, and the model has only {} positions",
         limits.context_length, config.context_length);
  }
  const auto is_dynamic = [](const AttentionKind& kind) {
    return kind.rope.scaling.type == RopeScaling::Type::dynamic;
  };
  if (limits.context_length > config.context_length &&
      std::ranges::any_of(config.attention_kinds, is_dynamic)) {
    fail(ErrorCode::unsupported,
         "the context is {}, and Temper runs the 'rope_type' 'dynamic' only up to the model's {}",
         limits.context_length, config.context_length);
  }
  if (limits.get_page_count(0) * limits.page_size > INT32_MAX) {
    fail(ErrorCode::limit_exceeded, "{} sequences of {} tokens exceed the KV cache's {} positions",
         limits.sequence_count, limits.context_length, INT32_MAX);
  }
  limits.batch_size =
      std::clamp(std::max(limits.batch_size, config.is_encoder ? limits.context_length : 0),
                 limits.sequence_count, limits.sequence_count * limits.context_length);

  const ElementType type = options.cache_type;
  if (!is_float(type) && type != ElementType::q8_0) {
    fail(ErrorCode::invalid_argument, "a KV cache cannot be {}; use f16, bf16, f32 or q8_0",
         get_name(type));
  }
  if (config.head_dim % get_block_size(type) != 0) {
    fail(ErrorCode::unsupported,
         "a {} cache needs heads of a multiple of {} values, and this "
         "model's have {}; use f16",
         get_name(type), get_block_size(type), config.head_dim);
  }
  return {limits, type};
}

// Returns the largest batch of each output kind, and the small batches whose kernels may need more
// workspace.
std::vector<BatchShape> list_worst_case_shapes(const CacheLimits& limits, int64_t logit_row_count,
                                               std::span<Device* const> devices) {
  std::vector<BatchShape> shapes;
  const auto add = [&](const BatchShape& shape) {
    if (std::ranges::count(shapes, shape) == 0) shapes.push_back(shape);
  };
  std::vector<int64_t> batch_sizes{limits.batch_size};
  for (const Device* device : devices) {
    std::ranges::copy(device->get_batch_thresholds(), std::back_inserter(batch_sizes));
  }
  for (const int64_t max_token_count : batch_sizes) {
    const int64_t token_count = std::min(max_token_count, limits.batch_size);
    if (logit_row_count > 0) add({token_count, std::min(token_count, logit_row_count)});
    add({token_count, token_count, OutputKind::hidden});
  }
  if (logit_row_count == 0) return shapes;
  add({limits.batch_size, 0});  // Its last layer is truncated, so its arena layout differs.
  add({1, 1});
  add({limits.sequence_count, limits.sequence_count});
  return shapes;
}

}  // namespace

uint64_t get_host_memory_limit(const Device& host, const ModelOptions& options) {
  return std::min(host.get_available_memory(), options.host_memory_limit
                                                   ? *options.host_memory_limit
                                                   : read_available_memory_bytes());
}

ModelSetup::ModelSetup(const ModelFile& file, std::span<Device* const> all_devices,
                       const ModelOptions& options)
    : spec(file),
      cache(make_cache_layout(spec.config, options, all_devices.subspan(1))),
      logit_row_count(spec.config.is_encoder
                          ? 0
                          : std::clamp(options.logit_row_count, cache.limits.sequence_count,
                                       cache.limits.batch_size)),
      gpu_layer_count(all_devices.size() == 1 ? 0 : spec.config.layer_count),
      lazy_packing(options.lazy_packing),
      worst_case_shapes(list_worst_case_shapes(cache.limits, logit_row_count, all_devices)),
      devices(all_devices.begin(), all_devices.end()),
      scheduler(devices, {.plan_cache_bytes = 0}) {  // LoadedModel caches the plans.
  host_memory_limit = get_host_memory_limit(*devices[kHost], options);
  if (options.gpu_layer_count) {
    gpu_layer_count = std::min(
        gpu_layer_count, check_option("the number of GPU layers", *options.gpu_layer_count, 0));
  }
  const int64_t expert_layer_count =
      check_option("the number of GPU expert layers",
                   options.gpu_expert_layer_count.value_or(gpu_layer_count), 0);
  if (spec.config.experts.count > 0) {
    gpu_expert_layer_count = std::min(gpu_layer_count, expert_layer_count);
  }
  for (AttentionKind& kind : spec.config.attention_kinds) {
    kind.rope.select_frequencies(cache.limits.context_length);
  }
}

}  // namespace temper
