// The syntax that is inferred from a template, and the parser that follows it.
#include <gmock/gmock.h>

#include "runtime/base/error_testing.h"
#include "runtime/text/go_template.h"
#include "runtime/text/output/output_parser.h"

namespace temper {
namespace {

const std::vector<Tool> kTools = {
    {"get", "Gets <it>.",
     R"({"type":"object","properties":{"z":{"type":"string"},"a":{"type":["integer","null"]}}})"},
    {"get_all", "", R"({"type":"object"})"}};

// `calls` is the Jinja text for the calls of the message `m`.
OutputFormat make_format(const std::string& calls) {
  const ChatTemplate chat_template(
      "{{ tools | tojson }}{% for m in messages %}<turn>{{ m.role }}\n"
      "{% if m.thinking %}<idea>{{ m.thinking }}</idea>{% endif %}{{ m.content }}"
      "{% if m.tool_calls %}" +
          calls + "{% endif %}<stop>{% endfor %}",
      "", "");
  const std::string stop = "<stop>";
  return {.syntax = infer_output_syntax(chat_template, {&stop, 1}), .tools = kTools};
}

OutputFormat make_tagged_json_format() {
  return make_format(
      R"({% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call> {% endfor %})");
}

// Returns "THINKING|CONTENT|CALL|CALL...", which must be the same for every split of `text` in two.
std::string parse_output(const OutputFormat& format, std::string_view text) {
  std::string result;
  for (size_t split = 0; split <= text.size(); ++split) {
    const auto parser = OutputParser::create(format);
    ChatMessage message;
    for (const auto& parts : {parser->push(text.substr(0, split)), parser->push(text.substr(split)),
                              parser->finish()}) {
      for (const OutputPart& part : parts) append_part(part, message);
    }
    std::string summary = message.thinking + "|" + message.content;
    for (const ToolCall& call : message.tool_calls) summary += "|" + call.name + call.arguments;
    if (split == 0) result = summary;
    EXPECT_EQ(summary, result) << split;
  }
  return result;
}

TEST(OutputParser, SeparatesThinkingContentAndParallelCalls) {
  EXPECT_EQ(parse_output(make_tagged_json_format(),
                         "\n<idea>\na <call>\n</idea>\n\nb c\n"
                         R"(<call>{"name": "get_all", "arguments": {"z": "}</call> \""}}</call>)"
                         R"(<call>{"name":"get","arguments":{ }}</call>)"),
            R"(a <call>|b c|get_all{"z":"}</call> \""}|get{})");
}

TEST(OutputParser, KeepsPlainTextAndDropsIncompleteCalls) {
  const OutputFormat format = make_tagged_json_format();
  EXPECT_EQ(parse_output(format, " <id <idea> <cal"), "| <id <idea> <cal");
  EXPECT_EQ(parse_output(format, R"(a <call>{"name": "get", "arguments": {"z": )"), "|a");
  EXPECT_EQ(parse_output(format, "<idea>a "), "a |");
}

TEST(OutputParser, KeepsTriggersInsideStructuredOutput) {
  OutputFormat format = make_tagged_json_format();
  format.schema = "{}";
  EXPECT_EQ(parse_output(format, R"(["<call>"])"), R"(|["<call>"])");
  EXPECT_EQ(parse_output(format, R"( <call>{"name": "get", "arguments": {}}</call>)"), "||get{}");
}

TEST(OutputParser, DistinguishesBareCallsFromOtherJson) {
  const OutputFormat format = make_format("{{ m.tool_calls[0].function | tojson }}");
  EXPECT_FALSE(format.syntax.calls->separator);
  EXPECT_EQ(parse_output(
                format,
                R"({"name": "Ada"} {"name": "get", "age": 3} {"name":"get","arguments":{"a":1}})"),
            R"(|{"name": "Ada"} {"name": "get", "age": 3}|get{"a":1})");
}

TEST(OutputParser, ReadsListsWithoutTheirIds) {
  const OutputFormat format = make_format(
      R"([CALLS][{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception("id") }}{% endif %})"
      R"({{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "]" if loop.last else ", " }}{% endfor %})");
  EXPECT_TRUE(format.syntax.needs_short_ids);
  EXPECT_EQ(
      parse_output(
          format,
          R"([CALLS] [{"name": "get", "arguments": {}}, {"name": "get", "arguments": {"a": 2}}])"),
      R"(||get{}|get{"a":2})");
}

TEST(OutputParser, TypesTaggedParametersByTheirSchema) {
  const OutputFormat format = make_format(
      "{% for c in m.tool_calls %}<f={{ c.function.name }}>\n{% for k, v in c.function.arguments | "
      "items %}"
      "<p={{ k }}>\n{{ v }}\n</p>\n{% endfor %}</f>{% endfor %}");
  EXPECT_EQ(
      parse_output(format, "<f=get>\n<p=z>\n 1\n\n</p>\n<p=a>\n1\n</p>\n</f><f=get_all>\n</f>"),
      R"(||get{"z":" 1\n","a":1}|get_all{})");
}

TEST(OutputParser, ReadsHarmonyChannels) {
  const OutputFormat format{.syntax = OutputSyntax{.is_harmony = true}, .tools = kTools};
  EXPECT_EQ(parse_output(
                format,
                "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary"
                "<|message|>b<|end|><|start|>assistant<|channel|>commentary to=functions.get_all "
                R"(<|constrain|>json<|message|>{"z": "<|end|>"})"),
            R"(a|b|get_all{"z":"<|end|>"})");
}

TEST(OutputGrammar, NamesUnenforceableKeywordsOfStrictTools) {
  OutputFormat format = make_tagged_json_format();
  format.tools[0].parameters = R"({"properties":{"a":{"not":{}}}})";
  EXPECT_FALSE(make_output_grammar(format).empty());
  format.tools[0].is_strict = true;
  EXPECT_THAT([&] { make_output_grammar(format); }, FailsWith(ErrorCode::unsupported, "'not'"));
}

TEST(GoTemplate, ShowsToolsAndCallsAsOllamaDoes) {
  const std::vector<ChatMessage> chat = {
      {"assistant", "", "", {{"get", R"({"z":"x","a":[1]})", "id"}}}};
  const auto render = [&](const std::string& source) {
    return GoTemplate(source + "{{ if .Messages }}{{ end }}").render(chat, {.tools = kTools});
  };
  EXPECT_EQ(render("{{ (index .Tools 1).Function }}"),
            R"({"name":"get_all","description":"","parameters":{"type":"object"}})");
  EXPECT_EQ(render("{{ range .Tools }}{{ range $name, $p := .Function.Parameters.Properties }}"
                   "{{ $name }}:{{ $p.Type }}:{{ $p | toTypeScriptType }};{{ end }}{{ end }}"),
            "a:[integer null]:number | null;z:string:string;");
  EXPECT_EQ(
      render(
          "{{ range (index .Messages 0).ToolCalls }}{{ .ID }}{{ .Function.Arguments }}{{ end }}"),
      R"(id{"z":"x","a":[1]})");
}

}  // namespace
}  // namespace temper
