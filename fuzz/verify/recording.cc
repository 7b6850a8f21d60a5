#include "fuzz/verify/recording.h"

#include <fmt/core.h>

#include <algorithm>

#include "fuzz/trace/node_checker.h"
#include "fuzz/trace/runtime_trace.h"
#include "fuzz/verify/model_trace_graph.h"
#include "runtime/base/error.h"

namespace temper::verify {
namespace {

using reference::decode;
using reference::TensorRef;

void append_floats(std::vector<float>& to, std::span<const double> values) {
  for (const double value : values) to.push_back(static_cast<float>(value));
}

// Appends to `to` the rows of `cache` that a cache_write has just stored at `slots`.
void append_cache_rows(std::vector<float>& to, const TensorRef& cache, const TensorRef& slots) {
  const int64_t head_count = cache.type.shape[1];
  const int64_t page_size = cache.type.shape[2];
  std::vector<double> row(cache.type.shape[3]);
  for (const double entry : decode(slots)) {
    const auto slot = static_cast<int64_t>(entry);
    for (int64_t head = 0; head < head_count; ++head) {
      const int64_t index = (slot / page_size * head_count + head) * page_size + slot % page_size;
      decode(cache, index * std::ssize(row), row);
      append_floats(to, row);
    }
  }
}

// Adds one pass to a recording.
class PassRecorder {
 public:
  PassRecorder(const ModelGraph& model, const Bindings& bindings, Recording& recording,
               ThreadPool* pool)
      : model_(model),
        graph_(model.graph),
        trace_graph_(model, bindings),
        checker_(trace_graph_, {.pool = pool}),
        recording_(recording),
        pool_(pool) {
    for (uint32_t index = 0; index < graph_.size(); ++index) {
      const NodeId node{index};
      const std::span<const NodeId> inputs = graph_.get_inputs(node);
      const Op op = graph_.get_node(node).op;
      if (op == Op::attention) {
        caches_[inputs[1]] = &get_stage(node).keys;
        caches_[inputs[2]] = &get_stage(node).values;
      } else if (op == Op::top_k) {
        watch_node(node, get_stage(node).experts);
      } else if (op == Op::linear || op == Op::indexed_linear) {
        get_matmul(node).matrix = trace_graph_.get_matrix(inputs[1]);
        watch_node(inputs[0], get_matmul(node).input);
        watch_node(node, get_matmul(node).output);
      }
    }
    for (const NodeId node : model.layer_outputs) watch_node(node, get_stage(node).output);
    watch_node(model.result, recording_.stages.back().output);
  }

  void record_node(const TracedNode& step) {
    const fuzz::TraceEntry entry =
        fuzz::make_trace_entry(trace_graph_, to_index(step.node), 0, step);
    record_verdict(step, entry.kernel, checker_.check_entry(entry));
    record_activations(step.node, checker_.get_inputs(), entry.value);
    checker_.store_entry(entry);
  }

 private:
  RecordedStage& get_stage(NodeId node) {
    const std::vector<NodeId>& layer_outputs = model_.layer_outputs;
    return recording_.stages[std::ranges::lower_bound(layer_outputs, node) - layer_outputs.begin()];
  }

  RecordedMatmul& get_matmul(NodeId linear) {
    return recording_.matmuls[trace_graph_.get_matrix(graph_.get_inputs(linear)[1]).name];
  }

  void watch_node(NodeId node, RecordedActivation& activation) {
    watched_.emplace(trace_graph_.find_origin(node), &activation);
  }

  void record_verdict(const TracedNode& step, const KernelInfo& kernel,
                      const fuzz::NodeVerdict& verdict) {
    RecordedStage& stage = get_stage(step.node);
    stage.stats += verdict.stats;
    if (!verdict.violation) return;
    if (verdict.violation->kind == fuzz::NodeViolation::Kind::order) {
      fail(ErrorCode::internal, "{}: {}",
           graph_.describe(NodeId{static_cast<uint32_t>(verdict.violation->node)}),
           verdict.violation->message);
    }
    if (stage.violation) return;
    const DeviceIndex device = step.launch.device;
    stage.violation = {graph_.describe(step.node),
                       fmt::format("kernel {} on {}: {}", kernel.name,
                                   device == kHost ? "the cpu" : fmt::format("gpu {}", device - 1),
                                   verdict.violation->message)};
  }

  void record_activations(NodeId node, std::span<const TensorRef> inputs, const TensorRef& output) {
    for (auto [entry, end] = watched_.equal_range(node); entry != end; ++entry) {
      append_activation(*entry->second, node, output);
    }
    if (const auto cache = caches_.find(node); cache != caches_.end()) {
      append_activation(*cache->second, graph_.get_inputs(node)[1], inputs[1]);
      append_cache_rows(cache->second->used, output, inputs[2]);
    }
    if (graph_.get_node(node).op == Op::attention) {
      RecordedStage& stage = get_stage(node);
      append_activation(stage.queries, graph_.get_inputs(node)[0], inputs[0]);
      // The kernel's own error grows with the scores, and has already been checked.
      append_activation(
          stage.attention_output, node,
          reference::evaluate(Op::attention, graph_.get_attributes(node), inputs, pool_));
      append_floats(stage.attention_output.used, decode(output));
    }
  }

  void append_activation(RecordedActivation& activation, NodeId node, const TensorRef& rows) const {
    activation.node = graph_.describe(trace_graph_.find_origin(node));
    append_floats(activation.exact, decode(rows));
  }

  const ModelGraph& model_;
  const Graph& graph_;
  ModelTraceGraph trace_graph_;
  fuzz::NodeChecker checker_;
  Recording& recording_;
  ThreadPool* pool_;
  std::multimap<NodeId, RecordedActivation*> watched_;
  std::map<NodeId, RecordedActivation*> caches_;
};

std::vector<float> run_forward(Model& model, std::span<const Token> tokens,
                               ForwardOptions options) {
  const bool is_encoder = model.get_config().is_encoder;
  options.output_kind = is_encoder ? OutputKind::hidden : OutputKind::logits;
  const size_t prefill_token_count = tokens.size() - (is_encoder ? 0 : 1);
  std::vector<float> result;
  model.get_cache().clear(0);
  for (const std::span<const Token> part :
       {tokens.first(prefill_token_count), tokens.subspan(prefill_token_count)}) {
    if (part.empty()) continue;
    model.forward_in_batches(
        {.tokens = part, .output_count = part.size()},
        [&](std::span<const float> row) { result.insert(result.end(), row.begin(), row.end()); },
        options);
  }
  return result;
}

void record_distant_rotations(const ModelConfig& config, Recording& recording) {
  for (int64_t layer = 0; layer < config.layer_count; ++layer) {
    const Rope& rope = config.attention_kinds[config.attention_kind_by_layer[layer]].rope;
    rope.write_cos_sin(kDistantPosition, recording.stages[layer].distant_cos_sin.emplace(
                                             2 * rope.frequencies.size()));
  }
}

}  // namespace

ModelOptions reserve_token_capacity(ModelOptions options, size_t token_count) {
  options.context_length = options.context_length.value_or(token_count);
  options.logit_row_count = static_cast<int64_t>(token_count);
  return options;
}

Recording record_run(Model& model, std::span<const Token> tokens, ThreadPool* pool) {
  Recording recording{.tokens = {tokens.begin(), tokens.end()},
                      .context_length = model.get_limits().context_length};
  recording.stages.resize(model.get_config().layer_count + 1);
  record_distant_rotations(model.get_config(), recording);
  recording.result = run_forward(model, tokens, {.run = {.poison = true}});

  std::optional<PassRecorder> pass;
  ForwardOptions traced;
  traced.inspect = [&](const ModelGraph& graph, const Bindings& bindings) {
    pass.emplace(graph, bindings, recording, pool);
  };
  traced.run.trace = [&](const TracedNode& step) { pass->record_node(step); };
  const std::vector<float> result = run_forward(model, tokens, traced);

  RecordedStage& last = recording.stages.back();
  // The model caps the logits after the graph's last node.
  if (model.get_config().logit_softcap != 0) last.output.exact = result;
  if (!last.violation && !std::ranges::equal(std::as_bytes(std::span(result)),
                                             std::as_bytes(std::span(recording.result)))) {
    last.violation = {last.output.node,
                      "the normal run, which reuses memory, differs from the traced run"};
  }
  return recording;
}

}  // namespace temper::verify
