#include "runtime/text/go_template.h"

#include "runtime/base/error_testing.h"
#include "runtime/base/random.h"

namespace temper {
namespace {

const std::vector<ChatMessage> kChat = {
    {"system", "S"}, {"user", "a"}, {"user", "<b>"}, {"assistant", "c"}, {"user", "d"}};

std::string render_template(const std::string& source) {
  return GoTemplate("{{ $all := .Messages }}" + source).render(kChat);
}

std::string repeat_text(std::string_view text, size_t repeat_count) {
  std::string repeated;
  while (repeat_count-- > 0) repeated += text;
  return repeated;
}

// Each expected text is the output of Ollama 0.24.0.
const std::vector<std::pair<std::string, std::string>> kExamples = {
    {"a \n{{- 1 -}}\t b {{-3}} {{/* }} */}} {{- /* c */ -}} .", "a1b -3 ."},
    {R"({{ "\t\x41\u00e9\101\"" }}{{ `\n}}` }}{{ 'a' }})", "\tAéA\"\\n}}97"},
    {"{{ 0x1F }} {{ 017 }} {{ 1_000 }} {{ 1.50 }} {{ 1e6 }} {{ true }}",
     "31 15 1000 1.5 1e+06 true"},
    {"{{ .Nothing }} {{ .Tools }} {{ len .Tools }} {{ .System }}", "<no value> null 0 S"},
    {"{{ range $i, $m := $all }}{{ $i }}{{ $m.Role }}={{ .Content }};{{ end }}",
     "0system=S;1user=a\n\n<b>;2assistant=c;3user=d;"},
    {"{{ range $i, $_ := $all }}{{ eq (len (slice $.Messages $i)) 1 }} {{ end }}",
     "false false false true "},
    {"{{ $last := -1 }}{{ range $i, $_ := $all }}{{ if eq .Role `user` }}{{ $last = $i }}{{ end "
     "}}{{ end }}{{ $last }}",
     "3"},
    {"{{ $x := 1 }}{{ if $x := 2 }}{{ $x }}{{ end }}{{ $x }}", "21"},
    {"{{ range 9 }}{{ if eq . 1 2 }}{{ continue }}{{ else if gt . 4 }}{{ break }}{{ end }}{{ . "
     "}}{{ end }}",
     "034"},
    {"{{ range .Tools }}{{ .Get `a` }}{{ else }}none{{ end }}", "none"},
    {"{{ with .Nothing }}a{{ else with index $all 2 }}{{ .Content }}{{ end }}", "c"},
    {"{{ and 1 0 (index $all 9) }} {{ or `` `x` }} {{ not .Tools }} {{ ne .Nothing `` }}",
     "0 x true true"},
    {"{{ le `a` `b` }} {{ lt 2 1 }} {{ ge 1.5 1.5 }} {{ slice `hello` 1 3 }} {{ index `a` 0 }}",
     "true false true el 97"},
    {"{{ print 1 2 `a` 3 }}|{{ println `a` `b` }}{{ `x\"` | printf `%d%% %q` 5 }}",
     "1 2a3|a b\n5% \"x\\\"\""},
    {"{{ json (slice $all 1 2) }}{{ json .Tools }}",
     R"([{"Role":"user","Content":"a\n\n\u003cb\u003e","Thinking":"","Images":null,)"
     R"("ToolCalls":null,"ToolName":"","ToolCallID":""}]null)"},
    {"{{ html `<'&` }} {{ js `<'=` }} {{ urlquery `a b/` }}",
     R"(&lt;&#39;&amp; \u003C\'\u003D a+b%2F)"},
    {"{{ define `m` }}[{{ $.Role }}]{{ end }}{{ template `m` index $all 0 }}{{ block `n` 5 }}{{ . "
     "}}{{ end }}",
     "[system]5"},
    {"{{ (index $all 3).Content }}{{ len currentDate }}{{ ne currentDate yesterdayDate }}",
     "d10true"},
};

TEST(GoTemplate, RendersEachConstructAsOllamaDoes) {
  for (const auto& [source, expected] : kExamples)
    EXPECT_EQ(render_template(source), expected) << source;
}

TEST(GoTemplate, RunsOncePerTurnWithoutMessages) {
  EXPECT_EQ(GoTemplate("{{ if .System }}({{ .System }}){{ end }}Q{{ .Prompt }}A{{ .Response }}.")
                .render(kChat),
            "(S)Qa\n\n<b>Ac.QdA");
  EXPECT_EQ(GoTemplate("[{{ .Prompt }}]").render(kChat), "[a\n\n<b>]c[d]");
  EXPECT_EQ(
      GoTemplate("{{ if .Prompt }}{{ .Response }}x{{ end }}y").render(std::span(kChat).first(4)),
      "c");
  const std::vector<ChatMessage> unanswered = {{"user", "a"}, {"assistant", ""}, {"user", "b"}};
  EXPECT_EQ(GoTemplate("[{{ .Prompt }}]").render(unanswered), "[a][b]");
  EXPECT_THAT([] { GoTemplate("{{ .Prompt }}").render(std::vector<ChatMessage>{{"tool", "a"}}); },
              FailsWith(ErrorCode::invalid_argument, "role 'tool'"));
}

TEST(GoTemplate, EnablesThinkingByDefaultIfSupported) {
  const GoTemplate thinking_template(
      "{{ .IsThinkSet }} {{ .Think }}{{ range .Messages }}{{ .Thinking }}{{ end }}");
  EXPECT_EQ(thinking_template.render(kChat), "true true");
  EXPECT_EQ(thinking_template.render(kChat, {.enable_thinking = false}), "true false");
  EXPECT_EQ(render_template("{{ .IsThinkSet }}"), "false");
}

TEST(GoTemplate, ErrorReportsLineNumber) {
  for (const char* source : {"{{ if 1 }}",
                             "{{ end }}",
                             "{{ $y }}",
                             "{{ nothing }}",
                             "{{ `a }}",
                             "{{ 1",
                             "{{ break }}",
                             "{{ }}",
                             "{{ (1 }}",
                             "{{/* a }}",
                             "{{ 1x }}",
                             "{{ 'ab' }}",
                             "{{ index $all 4 }}",
                             "{{ slice $all 2 1 }}",
                             "{{ eq 1 `a` }}",
                             "{{ len 1 }}",
                             "{{ not }}",
                             "{{ (index $all 0).Nothing }}",
                             "{{ .System 1 }}",
                             "{{ template `none` }}",
                             "{{ range `a` }}{{ end }}",
                             "{{ $all }}"}) {
    EXPECT_THAT([&] { render_template(std::string("\n") + source); },
                FailsWith(ErrorCode::invalid_model, "line 2"))
        << source;
  }
}

TEST(GoTemplate, EnforcesSandboxLimits) {
  const auto expect_rejection = [](const std::string& source, ErrorCode code, const char* message) {
    EXPECT_THAT([&] { render_template(source); }, FailsWith(code, message));
  };
  expect_rejection("{{ range 1000000000000 }}{{ end }}", ErrorCode::limit_exceeded, "steps");
  expect_rejection("{{ $s := `a` }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}",
                   ErrorCode::limit_exceeded, "of text");
  expect_rejection("{{ block `a` 1 }}{{ template `a` }}{{ end }}", ErrorCode::limit_exceeded,
                   "nested");
  expect_rejection(repeat_text("{{ if 1 }}", 9999), ErrorCode::invalid_model, "nested");
  expect_rejection("{{" + repeat_text("(", 9999) + "}}", ErrorCode::invalid_model, "nested");
  expect_rejection("{{ 1" + repeat_text(" | not", 9999) + " }}", ErrorCode::invalid_model,
                   "nested");
  expect_rejection(repeat_text("{{ $a := 1 }}", 9999), ErrorCode::invalid_model, "variables");
  expect_rejection(repeat_text("a", size_t{1} << 20), ErrorCode::invalid_model, "larger than");
}

TEST(GoTemplate, SplicedExamplesRenderOrThrow) {
  Random random(1);
  const auto pick_fragment = [&](bool is_prefix) {
    const std::string& source = kExamples[random.next_below(kExamples.size())].first;
    const size_t split_offset = random.next_below(source.size());
    return is_prefix ? source.substr(0, split_offset) : source.substr(split_offset);
  };
  int rendered_count = 0;
  for (int iteration = 0; iteration < 5000; ++iteration) {
    const std::string start = pick_fragment(true);
    try {
      render_template(start + pick_fragment(false));
      ++rendered_count;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("the template, line "));
    }
  }
  EXPECT_GT(rendered_count, 100);
}

}  // namespace
}  // namespace temper
