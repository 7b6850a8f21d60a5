#include "fuzz/verify/verify.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "reference/models/forward.h"
#include "runtime/base/error.h"

namespace temper::verify {
namespace {

constexpr size_t kDefaultTokenCount = 32;

// Thrown to stop the reference's pass.
struct ViolationFound : std::exception {};

class LockstepComparator : public reference::ForwardHook {
 public:
  explicit LockstepComparator(const Recording& recording) : recording_(recording) {}

  Report run_reference(const ModelFile& file) && {
    try {
      enter_next_stage();
      std::vector<double> result = reference::run_forward_pass(
          file, recording_.tokens, this, nullptr,
          {recording_.context_length, std::bind_front(&LockstepComparator::follow_routing, this)});
      if (!is_last_stage()) throw_violation(get_stage().output, "the reference has no such layer");
      compare_and_adopt(get_stage().output, result);
    } catch (const ViolationFound&) {
      return std::move(report_);
    }
    return std::move(report_);
  }

 private:
  const RecordedMatmul& get_matmul(std::string_view matrix) {
    const auto matmul = recording_.matmuls.find(matrix);
    if (matmul != recording_.matmuls.end()) return matmul->second;
    throw_violation(get_stage().output,
                    fmt::format("the runtime never multiplies by '{}'", matrix));
  }

  // The product was checked against the runtime's own slice or stack of the file's tensors.
  void on_derived_matrix(const StoredTensor& expected) override {
    const RecordedMatmul& matmul = get_matmul(expected.name);
    if (matmul.matrix.type == expected.type &&
        matmul.matrix.read().as_text() == expected.read().as_text()) {
      return;
    }
    throw_violation(matmul.output,
                    fmt::format("the matrix differs from '{}' in the file", expected.name));
  }

  void on_matmul(std::string_view matrix, std::span<const double> input,
                 std::span<double> output) override {
    compare_activation(get_matmul(matrix).input, input);
    adopt_activation(get_matmul(matrix).output, output);
  }

  // Replaces `experts` by the runtime's. They may differ only where two scores are within
  // kTolerance of each other, relative to the row's largest magnitude.
  void follow_routing(std::span<const double> scores, std::span<int32_t> experts) {
    const RecordedActivation& routing = get_stage().experts;
    require_finite(routing, routing.exact, experts.size());
    const size_t expert_count = scores.size() / recording_.tokens.size();
    const size_t used_count = experts.size() / recording_.tokens.size();
    for (size_t index = 0; index < experts.size(); ++index) {
      const size_t token = index / used_count;
      const std::span row = scores.subspan(token * expert_count, expert_count);
      const auto [min_score, max_score] = std::ranges::minmax(row);
      const auto expert = static_cast<int32_t>(routing.exact[index]);
      const std::span earlier = experts.first(index).subspan(token * used_count);
      if (expert < 0 || expert >= std::ssize(row) || std::ranges::count(earlier, expert) > 0 ||
          !(std::abs(row[expert] - row[experts[index]]) <=
            kTolerance * std::max(-min_score, max_score))) {
        throw_violation(
            routing, fmt::format("at position {} the expert of rank {} is {}; expected {}", token,
                                 index % used_count, expert, experts[index]));
      }
      experts[index] = expert;
    }
  }

  void on_rope(const reference::RopeSpec& rope) override {
    const RecordedStage& stage = get_stage();
    if (!stage.distant_cos_sin) return;
    const std::span cos_sin(*stage.distant_cos_sin);
    require_finite(stage.queries, cos_sin, 2 * rope.frequencies.size());
    for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
      const std::complex<double> expected = rope.compute_rotation(kDistantPosition, pair);
      const double distance = compute_relative_distance(
          cos_sin.subspan(2 * pair, 2), std::array{expected.real(), expected.imag()});
      if (distance <= kTolerance) continue;
      throw_violation(stage.queries,
                      fmt::format("at position {} the rotation of pair {} has a relative distance "
                                  "of {:.2g} from the reference; expected at most {:.2g}",
                                  kDistantPosition, pair, distance, kTolerance));
    }
  }

  void on_attention_inputs(std::span<double> queries, std::span<double> keys,
                           std::span<double> values) override {
    compare_and_adopt(get_stage().queries, queries);
    compare_and_adopt(get_stage().keys, keys);
    compare_and_adopt(get_stage().values, values);
  }

  void on_attention_output(std::span<double> output) override {
    compare_and_adopt(get_stage().attention_output, output);
  }

  void on_layer_output(std::span<double> output) override {
    if (is_last_stage()) throw_violation(get_stage().output, "the reference has more layers");
    compare_and_adopt(get_stage().output, output);
    enter_next_stage();
  }

  const RecordedStage& get_stage() const { return recording_.stages[report_.stages.size() - 1]; }
  bool is_last_stage() const { return report_.stages.size() == recording_.stages.size(); }

  void enter_next_stage() {
    report_.stages.push_back({.name = fmt::format("layer {}", report_.stages.size())});
    StageReport& report = report_.stages.back();
    if (is_last_stage()) report.name = "output";
    report.stats = get_stage().stats;
    report.violation = get_stage().violation;
    if (report.violation) throw ViolationFound();
  }

  void compare_and_adopt(const RecordedActivation& activation, std::span<double> values) {
    compare_activation(activation, values);
    adopt_activation(activation, values);
  }

  void compare_activation(const RecordedActivation& activation, std::span<const double> expected) {
    require_finite(activation, activation.exact, expected.size());
    const size_t row_length = expected.size() / recording_.tokens.size();
    for (size_t token = 0; token < recording_.tokens.size(); ++token) {
      const double distance = compute_relative_distance(
          std::span(activation.exact).subspan(token * row_length, row_length),
          expected.subspan(token * row_length, row_length));
      report_.stages.back().distance = std::max(report_.stages.back().distance, distance);
      if (distance <= kTolerance) continue;
      throw_violation(
          activation,
          fmt::format("at position {} the relative distance from the reference is {:.2g}; "
                      "expected at most {:.2g}",
                      token, distance, kTolerance));
    }
  }

  void adopt_activation(const RecordedActivation& activation, std::span<double> values) {
    const std::vector<float>& used = activation.used.empty() ? activation.exact : activation.used;
    require_finite(activation, used, values.size());
    std::ranges::copy(used, values.begin());
  }

  // A node passes its bound if it propagates NaN, but a valid model has only finite activations.
  void require_finite(const RecordedActivation& activation, std::span<const float> values,
                      size_t count) {
    if (values.size() != count) {
      throw_violation(activation,
                      fmt::format("got {} values; the reference has {}", values.size(), count));
    }
    const auto non_finite =
        std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
    if (non_finite == values.end()) return;
    throw_violation(
        activation,
        fmt::format("position {} contains {}: a weight is corrupted, or a value is too "
                    "large for its type",
                    (non_finite - values.begin()) * recording_.tokens.size() / count, *non_finite));
  }

  [[noreturn]] void throw_violation(const RecordedActivation& activation, std::string message) {
    report_.stages.back().violation = {activation.node, std::move(message)};
    throw ViolationFound();
  }

  const Recording& recording_;
  Report report_;
};

}  // namespace

double compute_relative_distance(std::span<const float> got, std::span<const double> expected) {
  double squared_error = 0;
  double squared_norm = 0;
  for (size_t index = 0; index < got.size(); ++index) {
    squared_error += (got[index] - expected[index]) * (got[index] - expected[index]);
    squared_norm += expected[index] * expected[index];
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

Report compare_layers(const ModelFile& file, const Recording& recording) {
  return LockstepComparator(recording).run_reference(file);
}

EndToEndComparison compare_end_to_end(const ModelFile& file, const Recording& recording,
                                      ThreadPool* pool) {
  // Rounding errors decide near-ties, and another expert would change the result far more than they
  // do. compare_layers() checks that the routing is right for the runtime's own scores.
  auto stage = recording.stages.begin();
  const auto follow_routing = [&](std::span<const double> scores, std::span<int32_t> experts) {
    if (stage == recording.stages.end()) return;
    const std::vector<float>& recorded = (stage++)->experts.exact;
    const size_t expert_count = scores.size() / recording.tokens.size();
    const auto is_valid = [&](float expert) {
      return expert >= 0 && expert < static_cast<float>(expert_count);
    };
    if (recorded.size() != experts.size() || !std::ranges::all_of(recorded, is_valid)) return;
    std::ranges::transform(recorded, experts.begin(),
                           [](float expert) { return static_cast<int32_t>(expert); });
  };
  const std::vector<double> expected = reference::run_forward_pass(
      file, recording.tokens, nullptr, pool, {recording.context_length, follow_routing});
  return {{expected.begin(), expected.end()},
          expected.size() == recording.result.size()
              ? compute_relative_distance(recording.result, expected)
              : INFINITY};
}

std::vector<Token> get_verification_tokens(const ModelFile& file,
                                           const std::optional<std::string>& prompt) {
  if (!prompt && !has_tokenizer(file)) {
    std::vector<Token> tokens(kDefaultTokenCount);
    std::iota(tokens.begin(), tokens.end(), 0);
    return tokens;
  }
  std::vector<Token> tokens = load_tokenizer(file)->encode_prompt(
      prompt ? std::string_view(*prompt) : kDefaultPrompt, ControlTokens::parsed);
  if (tokens.empty()) {
    fail(ErrorCode::invalid_argument, "the prompt is empty, and this model adds no BOS token");
  }
  return tokens;
}

}  // namespace temper::verify
