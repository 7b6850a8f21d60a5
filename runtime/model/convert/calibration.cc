#include "runtime/model/convert/calibration.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/model/batch_inputs.h"
#include "runtime/model/convert/calibration_device.h"
#include "runtime/model/loaded_model.h"
#include "runtime/text/pre_tokenizer_names.h"

namespace temper {
namespace {

// Outlier columns are large on nearly every token, so a short, varied text is sufficient.
constexpr std::string_view kText =
    "Why does a kettle sing before it boils?\n"
    "\"Small bubbles form at 80 degrees, and collapse,\" said Maria.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
    "Der Zug nach Wien fährt heute. 天气很好。";
constexpr int64_t kMaxTokens = 64;
// Lower bound on a column's importance, because other texts may use the column more.
constexpr float kMinImportance = 0.05F;

std::vector<Token> make_calibration_tokens(const ModelFile& file, const ModelConfig& config) {
  std::vector<Token> tokens(kMaxTokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  if (has_tokenizer(file) && !needs_pre_tokenizer(file))
    tokens = load_tokenizer(file)->encode_prompt(kText, ControlTokens::as_text);
  std::erase_if(tokens, [&](Token token) { return token >= config.vocabulary_size; });
  tokens.resize(std::min({std::ssize(tokens), config.context_length, kMaxTokens}));
  return tokens;
}

// Returns each column's sum of squares over `rows`, relative to the mean over columns.
std::vector<float> compute_column_importance(std::span<const float> rows, size_t column_count) {
  std::vector<double> squares(column_count);
  for (; !rows.empty(); rows = rows.subspan(column_count)) {
    for (size_t column = 0; column < column_count; ++column)
      squares[column] += double{rows[column]} * rows[column];
  }
  const double mean =
      std::reduce(squares.begin(), squares.end()) / static_cast<double>(column_count);
  std::vector<float> importance(column_count, 1);
  if (!std::isnormal(mean)) return importance;
  std::ranges::transform(squares, importance.begin(), [&](double square) {
    return kMinImportance + (1 - kMinImportance) * static_cast<float>(square / mean);
  });
  return importance;
}

// Maps each node of `layer` to the weight matrices that multiply its values. The experts of a layer
// share one importance, since the text is too short to reach each of them.
std::multimap<NodeId, const Leaf*> find_consumer_matrices(const ModelGraph& layer) {
  const Graph& graph = layer.graph;
  std::multimap<NodeId, const Leaf*> consumers;
  for (size_t index = 0; index < graph.size(); ++index) {
    const auto node = static_cast<NodeId>(index);
    const Op op = graph.get_node(node).op;
    if (op != Op::linear && op != Op::indexed_linear) continue;
    NodeId input = graph.get_inputs(node)[0];
    while (graph.get_node(input).op == Op::cast || graph.get_node(input).op == Op::reshape) {
      input = graph.get_inputs(input)[0];
    }
    consumers.emplace(input,
                      &*std::ranges::find(layer.leaves, graph.get_inputs(node)[1], &Leaf::node));
  }
  return consumers;
}

class Calibration {
 public:
  Calibration(const ModelFile& file, Device* cpu, std::span<const Token> tokens)
      : cpu_(*cpu),
        is_gguf_(file.get_format() == ModelFormat::gguf),
        setup_(file, {&cpu, 1},
               {.context_length = std::ssize(tokens), .cache_type = ElementType::f32}),
        cache_(setup_.cache.limits, get_config().attention_kinds),
        shape_{std::ssize(tokens), std::ssize(tokens), OutputKind::hidden},
        hidden_(tokens.size() * get_config().hidden_size) {
    const Chunk chunk{0, tokens, tokens.size()};
    cache_.reserve_pages(0, tokens.size());
    inputs_.fill({&chunk, 1}, get_config(), cache_);
  }

  Importance run() && {
    for (int64_t layer = 0; layer < get_config().layer_count; ++layer) run_layer(layer);
    if (!get_config().is_encoder) {
      const TensorRole& output =
          get_config().tied_output ? setup_.spec.architecture.tensors.front() : kOutputMatrix;
      importance_[fmt::format("{}.weight", output.name)] =
          compute_column_importance(hidden_, get_config().hidden_size);
    }
    return std::move(importance_);
  }

 private:
  const ModelConfig& get_config() const { return setup_.spec.config; }

  // Returns the name of the GGUF tensor that has the rows of `matrix`, perhaps among others.
  std::string get_file_tensor_name(const Leaf& matrix) const {
    const std::string& name = matrix.source->name;
    return is_gguf_ ? name.substr(0, name.find('[')) : matrix.name;
  }

  void run_layer(int64_t index) {
    const ModelGraph layer =
        build_graph(setup_.spec, setup_.cache, Placement::make_host_only(get_config().layer_count),
                    shape_, index);
    const std::multimap<NodeId, const Leaf*> consumers = find_consumer_matrices(layer);
    const auto observe = [&](NodeId node, std::span<const std::byte> bytes) {
      const std::span values(reinterpret_cast<const float*>(bytes.data()),
                             bytes.size() / sizeof(float));
      for (auto [consumer, end] = consumers.equal_range(node); consumer != end; ++consumer) {
        const Leaf& matrix = *consumer->second;
        importance_[get_file_tensor_name(matrix)] =
            compute_column_importance(values, matrix.type.shape.back());
      }
    };

    Bindings bindings;
    std::vector<SharedBytes> matrices;
    std::list<PersistentTensor> persistent_tensors;
    for (const Leaf& leaf : layer.leaves) {
      // A corrupted matrix is rejected later, when it is quantized.
      persistent_tensors.push_back(
          leaf.kind == Leaf::Kind::matrix
              ? PersistentTensor::create_unpacked_weights(
                    cpu_, leaf.type, matrices.emplace_back(leaf.source->read()).span)
              : load_state(leaf, cpu_));
      bindings.persistent_tensors.push_back({leaf.node, &persistent_tensors.back()});
    }
    inputs_.bind(layer, cache_, bindings);
    const std::vector<float> input_hidden = hidden_;
    if (layer.hidden) {
      bindings.inputs.push_back({*layer.hidden, std::as_bytes(std::span(input_hidden))});
      observe(*layer.hidden, bindings.inputs.back().bytes);
    }
    bindings.outputs = {{layer.result, std::as_writable_bytes(std::span(hidden_))}};
    setup_.scheduler.run(
        *setup_.scheduler.plan(layer.graph), bindings,
        {.trace = [&](const TracedNode& step) { observe(step.node, step.value); }});
  }

  Device& cpu_;
  bool is_gguf_;
  ModelSetup setup_;
  KvCache cache_;
  BatchShape shape_;
  BatchInputs inputs_;
  std::vector<float> hidden_;
  Importance importance_;
};

}  // namespace

Importance calibrate(const ModelFile& file, uint64_t thread_count) {
  try {
    const std::vector<Token> tokens = make_calibration_tokens(file, ModelSpec(file).config);
    if (tokens.empty())
      fail(ErrorCode::unsupported, "{} has no tokens for English", file.get_name());
    const std::unique_ptr<Device> cpu = open_calibration_device(thread_count);
    return translate_bad_alloc([&] { return Calibration(file, cpu.get(), tokens).run(); });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;
    log(LogLevel::warning, "{}; quantizing without calibration", error.what());
    return {};
  }
}

}  // namespace temper
