// ceiling MODEL PROMPT GENERATE SEQUENCES THREADS
//
// Prints an upper bound on any runtime's tokens per second on this machine. It counts only the
// model's matrix multiplications (attention's in f32) and reading its weights and an f16 KV cache.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <string>

#include "bench/ceiling/peak_rates.h"
#include "runtime/formats/json_writer.h"
#include "runtime/model/architectures/architecture.h"
#include "runtime/model/model_spec.h"

namespace temper {
namespace {

class Ceiling {
 public:
  Ceiling(const ModelSpec& model, const PeakRates& peak) : config_(model.config), peak_(peak) {
    const std::string last_layer = make_layer_name(config_.layer_count - 1, "");
    for (const auto& [name, tensor] : model.tensors) {
      const auto bytes = static_cast<double>(tensor.type.get_size_bytes());
      weight_bytes_ += bytes;
      if (tensor.type.shape.size() < 2) continue;
      if (name.starts_with("token_embd") && !config_.tied_output) continue;
      // A token reads only the experts that it is routed to.
      const bool is_expert = name.find("_exps.") != std::string::npos;
      const double share = is_expert ? get_used_expert_share() : 1;
      const double seconds =
          share * static_cast<double>(tensor.type.get_element_count()) /
          (is_float(tensor.type.element) ? peak.float_multiply_adds : peak.int8_multiply_adds);
      (is_expert ? expert_bytes_ : streamed_bytes_) += bytes;
      token_seconds_ += seconds;
      // In the last layer, a prompt token needs only its key and value projections.
      const bool fills_cache = name.ends_with("attn_k.weight") || name.ends_with("attn_v.weight");
      if (name.starts_with("blk.") && (fills_cache || !name.starts_with(last_layer))) {
        prompt_token_seconds_ += seconds;
      }
    }
  }

  double get_weight_bytes() const { return weight_bytes_; }
  double compute_cache_bytes(int64_t token_count) const {
    return 4 * count_attended_positions(token_count, config_.layer_count) *
           static_cast<double>(config_.kv_head_count * config_.head_dim);
  }

  double compute_prefill_seconds(int64_t token_count) const {
    double seconds = 0;
    for (int64_t length = 1; length <= token_count; ++length) {
      seconds += prompt_token_seconds_ + compute_attention_seconds(length, config_.layer_count - 1);
    }
    return seconds;
  }

  double compute_decode_step_seconds(int64_t length, double sequence_count) const {
    const double expert_share = 1 - std::pow(1 - get_used_expert_share(), sequence_count);
    return std::max(
        (streamed_bytes_ + expert_share * expert_bytes_ +
         sequence_count * compute_cache_bytes(length)) /
            peak_.bytes_read,
        sequence_count * (token_seconds_ + compute_attention_seconds(length, config_.layer_count)));
  }

 private:
  double get_used_expert_share() const {
    return static_cast<double>(config_.experts.used_count) /
           static_cast<double>(std::max<int64_t>(config_.experts.count, 1));
  }
  // Returns the number of positions that the last of `length` tokens attends to, summed over the
  // first `layer_count` layers.
  double count_attended_positions(int64_t length, int64_t layer_count) const {
    int64_t total = 0;
    for (int64_t layer = 0; layer < layer_count; ++layer) {
      const int64_t window = config_.attention_kinds[config_.attention_kind_by_layer[layer]].window;
      total += window == 0 ? length : std::min(length, window);
    }
    return static_cast<double>(total);
  }
  double compute_attention_seconds(int64_t length, int64_t layer_count) const {
    return 2 * count_attended_positions(length, layer_count) *
           static_cast<double>(config_.head_count * config_.head_dim) / peak_.float_multiply_adds;
  }

  ModelConfig config_;
  PeakRates peak_;
  double weight_bytes_ = 0;
  double streamed_bytes_ = 0;  // Without the experts.
  double expert_bytes_ = 0;
  double token_seconds_ = 0;
  double prompt_token_seconds_ = 0;
};

void print_ceilings(const std::string& path, int64_t prompt_token_count,
                    int64_t generated_token_count, double sequence_count, size_t thread_count) {
  const ModelSpec model(open_model_file(path));
  ThreadPool pool(thread_count);
  const PeakRates peak = measure_peak_rates(pool);
  const Ceiling ceiling(model, peak);
  const JsonObjectText figures{
      {"prefill_tokens_per_second", static_cast<double>(prompt_token_count) /
                                        ceiling.compute_prefill_seconds(prompt_token_count)},
      {"decode_tokens_per_second",
       sequence_count / ceiling.compute_decode_step_seconds(
                            prompt_token_count + generated_token_count / 2, sequence_count)},
      {"weight_bytes", ceiling.get_weight_bytes()},
      {"cache_bytes",
       sequence_count * ceiling.compute_cache_bytes(prompt_token_count + generated_token_count)},
      {"float_products_per_second", peak.float_multiply_adds},
      {"byte_products_per_second", peak.int8_multiply_adds},
      {"bytes_read_per_second", peak.bytes_read}};
  fmt::print("{}\n", figures.get_text());
}

}  // namespace
}  // namespace temper

int main(int argument_count, char** arguments) try {
  if (argument_count != 6) {
    std::fputs("usage: ceiling MODEL PROMPT GENERATE SEQUENCES THREADS\n", stderr);
    return 2;
  }
  temper::print_ceilings(arguments[1], std::stoll(arguments[2]), std::stoll(arguments[3]),
                         std::stod(arguments[4]), std::stoul(arguments[5]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "ceiling: %s\n", error.what());
  return 2;
}
