// The cost of constrained decoding for each token: the sampler with a grammar, and without.
// $TEMPER_VOCABULARY names the model whose vocabulary is used, by default the synthetic 1B shape.
#include <benchmark/benchmark.h>

#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "runtime/engine/open_model.h"
#include "runtime/engine/sampler.h"
#include "runtime/text/output/output_format.h"

namespace temper {
namespace {

constexpr std::string_view kReply = R"({
  "title": "The history of the lighthouse at the northern cape",
  "summary": "Built in 1874 from local granite, it guided \"herring\" fleets for a century, and now houses a museum of maritime instruments.",
  "rating": 4.5,
  "visitors": [{"name": "Ada Lovelace", "age": 36, "date": "2024-02-29"}, {"name": "Alan Turing", "age": 41, "date": "2023-06-23"}]
})";

// Returns a schema of kReply in which `string` is the schema of each text.
std::string make_schema(const std::string& string) {
  return R"({"type":"object","properties":{"title":)" + string + R"(,"summary":)" + string +
         R"(,"rating":{"type":"number","minimum":0,"maximum":5},"visitors":{"type":"array","items":)"
         R"({"type":"object","properties":{"name":)" +
         string + R"(,"age":{"type":"integer"},"date":{"type":"string","format":"date"}}}}}})";
}

// The lengths are those of kReply's longest texts, so that the reply reaches each limit.
constexpr std::string_view kTightSchema = R"({"type":"object","properties":{
    "title":{"type":"string","maxLength":50},"summary":{"type":"string","maxLength":126},
    "rating":{"type":"number"},"visitors":{"type":"array","items":{"type":"object","properties":{
    "name":{"type":"string","maxLength":12},"age":{"type":"integer"},
    "date":{"type":"string","format":"date"}}}}}})";

const Tokenizer& get_tokenizer() {
  const char* model = std::getenv("TEMPER_VOCABULARY");
  static const auto tokenizer =
      load_tokenizer(open_model(model != nullptr ? model : "synthetic:llama-3.2-1b:q4_0"));
  return *tokenizer;
}

void report_token_time(benchmark::State& state, size_t token_count) {
  state.counters["token_time"] = benchmark::Counter(
      static_cast<double>(token_count),
      benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert);
}

// Samples kReply from random logits, in which its token is by far the highest. The argument selects
// whether the grammar's masks are already cached.
void sample_reply(benchmark::State& state, const std::string& schema) {
  constexpr float kReplyLogit = 100;
  const Tokenizer& tokenizer = get_tokenizer();
  const std::vector<Token> tokens = tokenizer.encode(kReply, ControlTokens::as_text);
  std::vector<float> logits(tokenizer.size());
  Random random(1);
  for (float& logit : logits) logit = static_cast<float>(random.next_normal());
  const std::string grammar = make_output_grammar({.schema = schema});
  std::optional<GrammarCompiler> compiler;
  const auto sample_tokens = [&] {
    Sampler sampler({.seed = 1}, {},
                    grammar.empty() ? nullptr : compiler->make_matcher(grammar, {}));
    for (const Token token : tokens) {
      const float logit = std::exchange(logits[token], kReplyLogit);
      if (sampler.sample(logits, {}) != token)
        return state.SkipWithError("the grammar rejects the reply");
      logits[token] = logit;
    }
  };
  for ([[maybe_unused]] auto iteration : state) {
    state.PauseTiming();
    const bool is_cached = state.range(0) != 0;
    if (!compiler || !is_cached) {
      compiler.emplace(tokenizer, logits.size());
      if (is_cached) sample_tokens();
    }
    state.ResumeTiming();
    sample_tokens();
  }
  report_token_time(state, tokens.size());
}

// Computes the whole mask before each token of kReply, as the sampler does without `top_k`.
void mask_reply(benchmark::State& state, const std::string& schema) {
  const Tokenizer& tokenizer = get_tokenizer();
  const std::vector<Token> tokens = tokenizer.encode(kReply, ControlTokens::as_text);
  std::vector<float> logits(tokenizer.size());
  GrammarCompiler compiler(tokenizer, logits.size());
  for ([[maybe_unused]] auto iteration : state) {
    const auto matcher = compiler.make_matcher(make_output_grammar({.schema = schema}), {});
    for (const Token token : tokens) {
      matcher->apply_mask(logits);
      matcher->accept_token(token);
    }
  }
  report_token_time(state, tokens.size());
}

void set_arguments(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgName("cached")->Arg(0)->Arg(1)->Iterations(2)->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(sample_reply, no_grammar, "")->Apply(set_arguments);
BENCHMARK_CAPTURE(sample_reply, json, std::string(kAnyObjectSchema))->Apply(set_arguments);
BENCHMARK_CAPTURE(sample_reply, schema, make_schema(R"({"type":"string"})"))->Apply(set_arguments);
BENCHMARK_CAPTURE(sample_reply, max_length, make_schema(R"({"type":"string","maxLength":200})"))
    ->Apply(set_arguments);
BENCHMARK_CAPTURE(sample_reply, reached_max_length, std::string(kTightSchema))
    ->Apply(set_arguments);
BENCHMARK_CAPTURE(sample_reply, pattern, make_schema(R"({"type":"string","pattern":"^[A-Z].+$"})"))
    ->Apply(set_arguments);
BENCHMARK_CAPTURE(mask_reply, max_length, make_schema(R"({"type":"string","maxLength":200})"))
    ->Iterations(1);
BENCHMARK_CAPTURE(mask_reply, reached_max_length, std::string(kTightSchema))->Iterations(1);

}  // namespace
}  // namespace temper
