#include "fuzz/targets/external_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "fuzz/targets/description.h"
#include "fuzz/targets/external_target.h"
#include "fuzz/targets/model_node.h"
#include "fuzz/targets/supervisor.h"
#include "runtime/formats/json_writer.h"

namespace temper::fuzz {
namespace {

// One request may load a model of any size, or run all of it.
constexpr ResourceLimits kLimits{Seconds{3600}, UINT64_MAX};
constexpr int64_t kDefaultBatchSize = 512;
// The centered distance between two outputs of a model from which one of them is garbage. It is not
// derived: quantized activations make runs differ by a few hundredths, and the logits of two
// different tokens of a text differ by about 0.7.
constexpr double kMaxOutputDistance = 0.5;

std::vector<float> read_floats(const JsonValue& value) {
  JsonObject range(value);
  const SharedBytes bytes = read_file_range(range);
  std::vector<float> values(bytes.span.size() / sizeof(float));
  std::ranges::copy(bytes.span.first(values.size() * sizeof(float)),
                    std::as_writable_bytes(std::span(values)).begin());
  return values;
}

// Returns the relative RMS distance of `got` from `expected`, without the mean of each row. A
// trained model's logits have a mean of several standard deviations, which softmax ignores and
// which would make unrelated rows look close.
double compute_centered_distance(std::span<const float> got, std::span<const float> expected,
                                 size_t row_length) {
  double squared_error = 0;
  double squared_norm = 0;
  for (size_t start = 0; start < got.size(); start += row_length) {
    const auto compute_mean = [&](std::span<const float> values) {
      const std::span row = values.subspan(start, row_length);
      return std::accumulate(row.begin(), row.end(), 0.0) / static_cast<double>(row_length);
    };
    const double got_mean = compute_mean(got);
    const double expected_mean = compute_mean(expected);
    for (size_t index = start; index < start + row_length; ++index) {
      const double centered = expected[index] - expected_mean;
      const double error = got[index] - got_mean - centered;
      squared_error += error * error;
      squared_norm += centered * centered;
    }
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

// Describes the part of `recording.result` that is further than kMaxOutputDistance from `expected`.
// The last token is a part of its own, since only it runs the kernels that generate text. The
// others are one part, since a near-tie between experts may move a single row by almost that limit.
std::optional<std::string> describe_distant_output(const verify::Recording& recording,
                                                   std::span<const float> expected,
                                                   std::string_view expected_name) {
  const std::span<const float> got(recording.result);
  if (got.size() != expected.size()) {
    return fmt::format("it has {} values, and {} has {}", got.size(), expected_name,
                       expected.size());
  }
  const size_t row_length = got.size() / recording.tokens.size();
  const size_t batch_size = got.size() - row_length;
  for (const auto& [part, start, size] : {std::tuple("the prompt", size_t{0}, batch_size),
                                          std::tuple("the last token", batch_size, row_length)}) {
    const double distance = compute_centered_distance(got.subspan(start, size),
                                                      expected.subspan(start, size), row_length);
    if (distance <= kMaxOutputDistance) continue;
    return fmt::format("for {}, its relative distance from {} is {:.2g}", part, expected_name,
                       distance);
  }
  return std::nullopt;
}

JsonObjectText make_start_request(const ExternalModelOptions& options) {
  const std::optional<int64_t> gpu_layer_count = options.model.gpu_layer_count;
  return {{"task", "start_model"},
          {"path", options.path},
          {"prompt", options.prompt},
          {"rig", to_string(RigSpec{options.rig})},
          {"threads", options.thread_count},
          {"batch", options.model.batch_size.value_or(kDefaultBatchSize)},
          {"cache_type", get_name(options.model.cache_type)},
          {"gpu_layers", std::min<int64_t>(gpu_layer_count.value_or(-1), INT32_MAX)},
          {"flash_attention", options.allows_flash_attention}};
}

class ModelVerifier {
 public:
  ModelVerifier(const std::string& target_name, ThreadPool* pool)
      : target_name_(target_name), supervisor_({find_external_program(target_name)}), pool_(pool) {}

  ExternalModelReport run(const ExternalModelOptions& options) && {
    try {
      read_description();
      JsonObjectText request = make_start_request(options);
      request.add_member("scratch", scratch_directory_.get_path());
      while (!is_finished_) {
        read_document(supervisor_.send_request(request.get_text(), kLimits, {}), "the response",
                      [&](JsonObject& response) { handle_response(response); });
        request = {{"task", "resume_model"}};
      }
    } catch (const Failure& failure) {
      if (result_.report.stages.empty()) {
        fail(ErrorCode::invalid_argument,
             "target '{}' failed before the model's first node: {}\n{}", target_name_,
             failure.result.message, failure.result.log);
      }
      result_.has_crashed = true;
      record_failure(failure.result.message, 0);
    }
    return std::move(result_);
  }

 private:
  void read_description() {
    const JsonObjectText request{{"task", "describe"}};
    const Description description =
        parse_description(supervisor_.send_request(request.get_text(), kLimits, {}));
    if (!description.traces_models) {
      fail(ErrorCode::invalid_argument, "target '{}' cannot run models; use ggml", target_name_);
    }
    result_.version = description.name + ' ' + description.version;
    contract_ = description.contract;
    // A mask is infinite, and an unexposed cast stands for a conversion that a kernel may omit.
    contract_.relaxations.finite_only = false;
    contract_.relaxations.excess_precision = true;
  }

  void handle_response(JsonObject& response) {
    if (const std::optional<JsonValue> status = response.find("died")) {
      throw make_crash_failure(static_cast<int>(status->get_unsigned() & 0xffff),
                               supervisor_.take_log());
    }
    if (const std::optional<JsonValue> code = response.find("error")) {
      fail(code->get_enum(ErrorCode::internal), "{}\n{}", response.require("message").get_string(),
           supervisor_.take_log());
    }
    if (const std::optional<JsonValue> output = response.find("output")) {
      JsonObject range(*output);
      check_output(read_file_range(range));
    } else if (const std::optional<JsonValue> tokens = response.find("tokens")) {
      result_.recording.tokens = tokens->get_list(
          [](const JsonValue& token) { return static_cast<Token>(token.get_unsigned()); });
      result_.recording.result = read_floats(response.require("normal"));
      result_.traced_result = read_floats(response.require("traced"));
      if (result_.report.stages.empty() || node_)
        tokens->throw_invalid("expected a node or its output");
      const size_t token_count = result_.recording.tokens.size();
      const size_t value_count = result_.recording.result.size();
      if (token_count == 0 || value_count == 0 || value_count % token_count != 0)
        tokens->throw_invalid("expected one token for each row of 'normal'");
      is_finished_ = true;
    } else {
      read_announcement(response);
    }
  }

  void read_announcement(JsonObject& announcement) {
    const JsonValue name = announcement.require("node");
    if (node_) name.throw_invalid("expected the output of the previous node");
    node_name_ = name.get_string();
    pending_ = {announcement.require("op").get_string(),
                announcement.require("backend").get_string()};
    is_on_gpu_ = announcement.require("gpu").get_boolean();
    std::vector<verify::StageReport>& stages = result_.report.stages;
    const std::string stage = announcement.require("stage").get_string();
    stage_index_ = std::ranges::find(stages, stage, &verify::StageReport::name) - stages.begin();
    if (stage_index_ == stages.size()) stages.push_back({.name = stage, .distance = NAN});
    if (const std::optional<JsonValue> reason = announcement.find("unchecked")) {
      count_unchecked_node(reason->get_string());
      return;
    }
    announcement.read("rotation_error", contract_.relaxations.rotation_error,
                      &JsonValue::get_number);
    node_.emplace(announcement);
  }

  void check_output(const SharedBytes& output) {
    if (!node_)
      fail(ErrorCode::invalid_argument, "target '{}' sent an output without a node", target_name_);
    const reference::Verdict verdict =
        node_->check_output(output.span, contract_, is_on_gpu_, pool_);
    result_.report.stages[stage_index_].stats += verdict.stats;
    if (verdict.mismatch) {
      record_failure(verdict.mismatch->message, verdict.mismatch->position);
    } else if (verdict.stats.vacuous_count == verdict.stats.element_count) {
      count_unchecked_node("every bound is vacuous");
    } else {
      ++result_.checked_node_count;
    }
    node_.reset();
    pending_.reset();
  }

  void count_unchecked_node(std::string_view reason) {
    ++result_.unchecked_node_counts[fmt::format("{}: {}", pending_.value().op, reason)];
  }

  void record_failure(const std::string& message, int64_t position) {
    is_finished_ = true;
    result_.report.stages.resize(stage_index_ + 1);
    result_.report.stages.back().violation = {
        pending_ ? fmt::format("node '{}' ({} on {})", node_name_, pending_->op, pending_->backend)
                 : fmt::format("after node '{}'", node_name_),
        message};
    result_.failed_node = pending_;
    if (!node_) return;
    Case& test_case = result_.failed_node.value().test_case.emplace(node_->make_case(position));
    test_case.about = fmt::format("The real inputs of {} in {}",
                                  result_.report.stages.back().violation->node, result_.version);
  }

  std::string target_name_;
  ScratchDirectory scratch_directory_;  // Declared first, so that it outlives the program.
  Supervisor supervisor_;
  ThreadPool* pool_;
  Contract contract_;
  ExternalModelReport result_;
  bool is_finished_ = false;
  // Of the node that was announced last.
  std::string node_name_;
  size_t stage_index_ = 0;
  bool is_on_gpu_ = false;
  std::optional<FailedNode> pending_;  // Unset once its output is checked.
  std::optional<ModelNode> node_;
};

}  // namespace

std::string_view ExternalModelReport::get_verdict() const {
  if (!report.has_passed()) return has_crashed ? "crash" : "mismatch";
  return unchecked_node_counts.empty() ? "pass" : "incomplete";
}

void ExternalModelReport::check_output_distances(std::span<const float> reference_result) {
  std::optional<verify::Violation>& violation = report.stages.back().violation;
  if (const auto message = describe_distant_output(recording, traced_result, "the traced run")) {
    violation = {"the run without tracing",
                 *message + "; only it has fused kernels and sums in 16 bits"};
    return;
  }
  if (reference_result.empty()) return;
  if (const auto message = describe_distant_output(recording, reference_result, "the reference")) {
    violation = {"the model's output",
                 *message + "; the graph, a copy between devices or an unchecked node is wrong"};
  }
}

ExternalModelReport verify_external_model(const std::string& target_name,
                                          const ExternalModelOptions& options, ThreadPool* pool) {
  return ModelVerifier(target_name, pool).run(options);
}

}  // namespace temper::fuzz
