// Fuzzes the parsers of tokenizer files and chat templates.

#include <array>

#include "fuzz/libfuzzer/file_invariants.h"
#include "fuzz/libfuzzer/input_files.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/go_template.h"

namespace temper::fuzz {
namespace {

// Returns the Protobuf encoding of a length-delimited field of under 128 bytes.
std::string encode_field(int number, const std::string& bytes) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

// Each piece has its text, score and type. The model type is BPE, and extra whitespace is
// preserved.
std::string make_sentence_piece_seed() {
  using namespace std::string_literals;
  std::string model;
  for (const auto& [text, kind] : {std::pair{"<unk>", '\2'},
                                   {"<s>", '\3'},
                                   {"</s>", '\3'},
                                   {"<0x0A>", '\6'},
                                   {"a", '\1'},
                                   {"b", '\1'},
                                   {"ab", '\1'}}) {
    model += encode_field(1, encode_field(1, text) + "\x15\0\0\x80\xbf\x18"s + kind);
  }
  return model + encode_field(2, "\x18\2") + encode_field(3, "\x20\0"s);
}

std::string make_tokenizer_json_seed(Random& random) {
  constexpr std::array kPipelines = {
      R"("pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false,"use_regex":true},)"
      R"("decoder":{"type":"ByteLevel"},"model":{"type":"BPE","merges":["a b"],)",
      R"("normalizer":{"type":"NFC"},"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Split",)"
      R"("pattern":{"Regex":"\\p{L}+|\\s+"},"behavior":"Isolated"},{"type":"Digits","individual_digits":true},)"
      R"({"type":"ByteLevel","use_regex":false}]},"model":{"type":"BPE","merges":[["a","b"]],)",
      R"("pre_tokenizer":{"type":"Metaspace","replacement":"\u2581","prepend_scheme":"first","split":false},)"
      R"("model":{"type":"BPE","byte_fallback":true,"unk_token":"[UNK]","merges":["a b"],)",
      R"("normalizer":{"type":"BertNormalizer","lowercase":true},"pre_tokenizer":{"type":"BertPreTokenizer"},)"
      R"("model":{"type":"WordPiece","unk_token":"[UNK]","continuing_subword_prefix":"##",)"};
  return fmt::format(R"({{"added_tokens":[{{"id":1,"content":"<s>","special":true}}],{})"
                     R"("vocab":{{"[UNK]":0,"<s>":1,"a":2,"b":3,"ab":4,"##b":5,"<0x0A>":6}}}}}})",
                     random.choose(kPipelines));
}

std::string make_tokenizer_seed(Random& random) {
  const std::string settings =
      R"({"add_bos_token":true,"bos_token":{"content":"<s>"},"eos_token":"<s>","legacy":false})";
  return settings + kFileSeparator +
         (random.next_bool(0.8) ? make_tokenizer_json_seed(random)
                                : kFileSeparator + make_sentence_piece_seed());
}

InputResult run_tokenizer(std::string_view input) {
  const InputFiles files(input, {"tokenizer_config.json", "tokenizer.json", "tokenizer.model"});
  return run_allowing_rejection([&] { exercise_tokenizer(open_model_metadata(files.get_path())); });
}

std::string make_template_seed(Random& random) {
  constexpr std::array kFragments = {
      "{% for m in messages %}{{ loop.index0 }}<{{ m['role'] | upper }}>{{ m.content | trim }}{% "
      "endfor %}",
      "{%- if add_generation_prompt and not tools is defined -%} {{ bos_token + 'a' * 3 }} {% else "
      "%}{{ eos_token }}{% endif %}",
      "{% set state = namespace(n=0) %}{% for i in range(3) if i % 2 == 0 %}{% set state.n = "
      "state.n + i %}{% endfor %}{{ state.n }}",
      "{{ messages[::-1][0].content.split(' ')[-1].strip() ~ (messages | length // 2) }}{# note #}",
      "{{ {'k': [1, 2.5, none, true]} | tojson(indent=2) }}{{ 'x' if 'a' in 'abc' else 'y' }}",
      "{% macro say(a, b='z') %}{{ a }}{{ b }}{% endmacro %}{{ say(1) }}",
      "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(', ') "
      "}}"};
  const std::string first = random.choose(kFragments);
  return first + random.choose(kFragments);
}

std::vector<ChatMessage> make_short_chat() {
  return {{"system", "Be brief."}, {"user", " a b\xc3\xa9 "}};
}

InputResult run_template(std::string_view source) {
  return run_allowing_rejection(
      [&] { ChatTemplate(source, "<s>", "</s>").render(make_short_chat()); });
}

std::string make_go_template_seed(Random& random) {
  constexpr std::array kFragments = {
      "{{ range $i, $m := .Messages }}{{ len (slice $.Messages $i) }}{{ json $m }}{{ end }}",
      "{{- if and .System (ne .Prompt `a`) }}{{ .System }}{{ else }}{{ .Response }}{{ end -}}",
      "{{ $n := 0x1f }}{{ range 3 }}{{ $n = . }}{{ if gt $n 1 }}{{ break }}{{ end }}{{ end }}",
      R"({{ with index "\u00e9" 1 }}{{ . | printf "%q %d" "a" | html }}{{ end }}{{/* c */}})"};
  const std::string first = random.choose(kFragments);
  return first + random.choose(kFragments) + "{{ block `b` 1.5 }}{{ print . }}{{ end }}";
}

InputResult run_go_template(std::string_view source) {
  return run_allowing_rejection([&] { GoTemplate(source).render(make_short_chat()); });
}

}  // namespace

const InputKind kTokenizerInput{"tokenizer", make_tokenizer_seed, run_tokenizer};
const InputKind kTemplateInput{"template", make_template_seed, run_template};
const InputKind kGoTemplateInput{"go_template", make_go_template_seed, run_go_template};

}  // namespace temper::fuzz
