// Fuzzes the parsers of model output, and the conversion of JSON Schemas to grammars.

#include <array>

#include "fuzz/libfuzzer/expected_errors.h"
#include "fuzz/libfuzzer/input_kind.h"
#include "runtime/engine/grammar.h"
#include "runtime/engine/open_model.h"
#include "runtime/text/output/output_parser.h"
#include "runtime/text/unicode.h"

namespace temper::fuzz {
namespace {

struct Family {
  OutputSyntax syntax;
  std::string_view example;
};

OutputSyntax make_syntax(CallSyntax calls) {
  return {.thinking_begin = "<think>", .thinking_end = "</think>", .calls = std::move(calls)};
}

const std::array<Family, 4>& get_families() {
  static const std::array<Family, 4> families = {
      Family{make_syntax({{R"(<call>{"name": ")"},
                          R"(", "arguments": )",
                          {},
                          R"(}</call><call>{"name": ")",
                          "}</call>"}),
             R"(<think> a </think> b <call>{"name": "f", "arguments": {"s": "}\"é"}}</call> )"
             R"(<call>{"name": "f2", "arguments": {}}</call>)"},
      Family{make_syntax({{R"({"name": ")", R"({"name":")"}, R"(", "parameters": )", {}, {}, "}"}),
             R"({"name": "f", "age": 1} {"name":"f2", "parameters": {"n": [1, {}]}})"},
      Family{make_syntax({{"<call><f="},
                          ">",
                          ParameterSyntax{"<p=", ">\n", "\n</p>"},
                          "</f></call><call><f=",
                          "</f></call>"}),
             "a<call><f=f><p=s>\n é \n</p> <p=n>\n[1]\n</p></f></call><call><f=f2></f></call>"},
      Family{OutputSyntax{.is_harmony = true},
             "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
             "<|end|><|start|>assistant<|channel|>commentary to=functions.f2 json<|message|>{}"}};
  return families;
}

// The first byte selects the format, and the rest is the model's output.
std::string make_output_seed(Random& random) {
  const size_t selector = random.next_below(24);
  return static_cast<char>(selector) + std::string(get_families()[selector % 4].example);
}

// Parses `text` in chunks of at most `max_size` characters.
ChatMessage parse_in_chunks(const OutputFormat& format, std::string_view text, Random& random,
                            size_t max_size) {
  const std::unique_ptr<OutputParser> parser = OutputParser::create(format);
  ChatMessage message;
  while (!text.empty()) {
    size_t size = 0;
    for (size_t count = 1 + random.next_below(max_size); count > 0 && size < text.size(); --count) {
      size += unicode::decode_first_character(text.substr(size)).bytes;
    }
    for (const OutputPart& part : parser->push(text.substr(0, size))) {
      check_invariant(unicode::get_valid_prefix_size(part.text) == part.text.size(),
                      "a part is valid UTF-8");
      append_part(part, message);
    }
    text.remove_prefix(size);
  }
  for (const OutputPart& part : parser->finish()) append_part(part, message);
  return message;
}

InputResult run_output(std::string_view input) {
  if (input.empty()) return {};
  const auto selector = static_cast<uint8_t>(input.front());
  const std::string_view text = input.substr(1, unicode::get_valid_prefix_size(input.substr(1)));
  const std::string parameters = R"({"properties":{"s":{"type":["string","null"]}}})";
  const OutputFormat format{.syntax = get_families()[selector % 4].syntax,
                            .start = static_cast<OutputFormat::Start>(selector / 4 % 3),
                            .tools = {Tool{"f", "", parameters}, Tool{"f2", "", parameters}},
                            .schema = selector / 12 % 2 == 0 ? "" : "{}"};
  Random random(0, input);
  const ChatMessage whole = parse_in_chunks(format, text, random, SIZE_MAX / 2);
  for (const size_t max_size : {1, 4, 32}) {
    const ChatMessage split = parse_in_chunks(format, text, random, max_size);
    check_invariant(split.tool_calls == whole.tool_calls && split.content == whole.content &&
                        split.thinking == whole.thinking,
                    "the parsed output does not depend on its chunks");
  }
  return {.is_accepted = text.size() + 1 == input.size()};
}

std::string make_schema_seed(Random& random) {
  constexpr std::array kSchemas = {
      R"({"type":"string","pattern":"^(a|[^b-d\\w]){2,3}\\d+$","maxLength":9})",
      R"({"type":["number","null"],"minimum":-1.5,"exclusiveMaximum":20})",
      R"({"type":"integer","multipleOf":7,"minimum":3})",
      R"({"type":"array","prefixItems":[{"format":"date"}],"items":{"$ref":"#"},"maxItems":3})",
      R"({"oneOf":[{"const":{"a":1}},{"type":"array","items":{"enum":[1,"b"]},"uniqueItems":true}]})",
      R"({"allOf":[{"propertyNames":{"maxLength":3}},{"additionalProperties":false}]})"};
  const std::string first = random.choose(kSchemas);
  return fmt::format(R"({{"properties":{{"a":{},"b":{}}},"required":["a"],"maxProperties":2}})",
                     first, random.choose(kSchemas));
}

// A schema is either rejected, or gives a grammar that XGrammar accepts.
InputResult run_schema(std::string_view schema) {
  static const auto tokenizer = load_tokenizer(open_model("synthetic:tiny-llama:f32"));
  std::string grammar;
  const InputResult result = run_allowing_rejection(
      [&] { grammar = make_output_grammar({.schema = std::string(schema)}); });
  if (!grammar.empty()) {
    std::vector<float> logits(tokenizer->size());
    GrammarCompiler(*tokenizer, logits.size()).make_matcher(grammar, {})->apply_mask(logits);
  }
  return result;
}

}  // namespace

const InputKind kOutputInput{"output", make_output_seed, run_output};
const InputKind kSchemaInput{"schema", make_schema_seed, run_schema};

}  // namespace temper::fuzz
