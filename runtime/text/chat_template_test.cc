#include "runtime/text/chat_template.h"

#include <array>

#include "runtime/base/error_testing.h"

namespace temper {
namespace {

std::string render_template(std::string_view source) {
  const std::array<ChatMessage, 2> messages = {{{"system", "s"}, {"user", "u"}}};
  return ChatTemplate(source, "<s>", "</s>").render(messages);
}

std::string repeat_text(std::string_view part, int repeat_count) {
  std::string text;
  for (; repeat_count > 0; --repeat_count) text += part;
  return text;
}

// Each expected text is the output of Python's jinja2, configured as in transformers.
constexpr std::pair<const char*, const char*> kConstructs[] = {
    {"a\n  {% if true %}\n b\n  {% endif %}\nc\n", "a\n b\nc"},
    {"a \n{%- if true -%}\n b {{- 1 -}} c{% endif %}", "ab1c"},
    {" {%+ if true +%}\nb{% endif %}", " \nb"},
    {"a{# note #}\nb {#- note -#} c", "abc"},
    {"a\r\nb\r\n", "a\nb"},
    {"{% raw %}{{ x }}{% endraw %}!", "{{ x }}!"},
    {R"({{ 'a\n\u00e9\x41\'' "b" }}{{ {'a': {'b': 1}}}})", "a\néA'b{'a': {'b': 1}}"},
    {R"({{ [1_000, 2.0, 1e20, true, none, 'it\'s', (1,), (), '\t'] }})",
     R"([1000, 2.0, 1e+20, True, None, "it's", (1,), (), '\t'])"},
    {"{{ [1 + 2 * 3, -7 // 2, -7 % 3, 7 / 2, 2 ** 10, -2 ** 2, 1.5 - 1] }}",
     "[7, -4, 2, 3.5, 1024, 4, 0.5]"},
    {"{{ 'a' ~ 1 ~ none ~ x }}{{ 'ab' * 2 }}{{ [1] + [2] * 2 }}", "a1Noneabab[1, 2, 2]"},
    {"{{ '%s=%d%%' % ('a', 1) }} {{ '%s' | format(2) }} {{ '{}{{{k}'.format(1, k=2) }}",
     "a=1% 2 1{2"},
    {"{{ [1 < 2 <= 2, 'a' > 'b', 1 == 1.0, [1] != [1], {'a': 1, 'b': 2} == {'b': 2, 'a': 1}] }}",
     "[True, False, True, False, True]"},
    {"{{ ['b' in 'abc', 1 not in [1], 'a' in {'a': 0}, 1 in x] }}", "[True, False, True, False]"},
    {"{{ [0 or 'a', 1 and [], not 1 == 2] }}", "['a', [], True]"},
    {"{{ 'a' if 0 else 'b' if 1 else 'c' }}{{ 'd' if 0 }}", "b"},
    {"{{ messages[0].role }} {{ messages[-1]['content'] }} {{ messages.0.x is defined }} {{ "
     "messages[9] is undefined }}",
     "system u False True"},
    {"{{ 'héllo'[1:3] }}{{ 'héllo'[-4] }}{{ [1, 2, 3][::-1] }}{{ [1, 2, 3][:-1] }}",
     "élé[3, 2, 1][1, 2]"},
    {"{% if 0 %}a{% elif '' %}b{% else %}c{% endif %}", "c"},
    {"{% for c in 'ab' %}{{ [loop.index, loop.index0, loop.revindex, loop.first, loop.last, "
     "loop.length] }}{% endfor %}",
     "[1, 0, 2, True, False, 2][2, 1, 1, False, True, 2]"},
    {"{% for n in range(1, 8, 2) if n != 3 %}{{ loop.previtem }}<{{ loop.nextitem }}{{ "
     "loop.cycle('a', 'b') }}{% endfor %}",
     "<5a1<7b5<a"},
    {"{% for n in [] %}a{% else %}b{% endfor %}", "b"},
    {"{% for n in range(9) %}{% if n is odd %}{% continue %}{% elif n > 4 %}{% break %}{% endif "
     "%}{{ n }}{% endfor %}",
     "024"},
    {"{% for k, (a, b) in {'k': [1, 2]}.items() %}{{ k }}{{ b }}{% endfor %}", "k2"},
    {"{% set a = 1 %}{% for n in [1, 2] %}{% set a = a + n %}{{ a }}{% endfor %}{{ a }}", "231"},
    {"{% set ns = namespace(n=0) %}{% for n in [1, 2] %}{% set ns.n = ns.n + n %}{% endfor %}{{ "
     "ns.n }}",
     "3"},
    {"{% set a, b = 1, 2 %}{% set c | upper %}x{{ b }}{% endset %}{{ c }}", "X2"},
    {"{% with a = 1 %}{{ a }}{% endwith %}{{ a }}{% filter trim | upper %} b {% endfilter %}",
     "1B"},
    {"{% macro f(n, s='-') %}{{ n }}{{ s ~ f(n - 1, s=s) if n }}{% endmacro %}{{ f(2) }} {{ f(1, "
     "'+') }}",
     "2-1-0 1+0"},
    {"{% set g = 1 %}{% macro f() %}{{ g }}{{ n }}{% endmacro %}{% for n in [5] %}{{ f() }}{% "
     "endfor %}",
     "1"},
    {"{{ [none is none, 'a' is string, {} is mapping, 1 is iterable, [] is sequence, 1 is number] "
     "}}",
     "[True, True, True, False, True, True]"},
    {"{{ [true is boolean, 1 is true, false is false, 1.0 is float, 1 is not integer, range is "
     "callable] }}",
     "[True, False, True, True, False, True]"},
    {"{{ [6 is divisibleby 3, 2 is even, 1 is in [1], 1 is sameas true, 2 is ge(2)] }}",
     "[True, True, True, False, True]"},
    {R"({{ {'b': [1, none], 'a': 'é"\n<'} | tojson }})", R"({"b": [1, null], "a": "é\"\n<"})"},
    {"{{ {'b': [], 'a': {1: 2}} | tojson(indent=1, sort_keys=true) }}",
     "{\n \"a\": {\n  \"1\": 2\n },\n \"b\": []\n}"},
    {"{{ ['é😀', 1] | tojson(ensure_ascii=true, separators=(',', ':')) }}",
     R"(["\u00e9\ud83d\ude00",1])"},
    {"{{ ' é ' | trim | length }}{{ 1 | string + 'a' }}{{ x | default('d') }}{{ '' | d('e', true) "
     "}}",
     "11ade"},
    {"{{ 'aB cD' | title }} {{ 'aB' | capitalize }} {{ 'É' | lower }} {{ 'aaa' | replace('a', 'b', "
     "2) }}",
     "Ab Cd Ab é bba"},
    {R"({{ '<' + '<' | safe }} {{ '&' | e }} {{ 'a\n\nb' | indent(2) }})", "&lt;< &amp; a\n\n  b"},
    {"{{ ['3.7' | int, 'x' | int(5), 2 | float, -3 | abs] }}", "[3, 5, 2.0, 3]"},
    {"{{ [3, 1, 2] | sort(reverse=true) | join('-') }} {{ 'ab' | list | first }}{{ [1, 2] | last "
     "}}",
     "3-2-1 a2"},
    {"{{ [[3, 1] | min, ['a', 'B'] | max, [1, 2] | sum, [1, 2] | reverse | list] }}",
     "[1, 'B', 3, [2, 1]]"},
    {"{{ {'b': 1, 'A': 2} | dictsort }} {{ {'a': 1} | items | list }} {{ ['a', 'A', 'b'] | unique "
     "| list }}",
     "[('A', 2), ('b', 1)] [('a', 1)] ['a', 'b']"},
    {"{{ messages | map(attribute='role') | map('upper') | join }}", "SYSTEMUSER"},
    {"{{ messages | selectattr('role', 'equalto', 'user') | list | length }}{{ messages | "
     "rejectattr('x') | list | length }}",
     "12"},
    {"{{ [0, 1, 2] | select | list }}{{ [1, 2] | reject('odd') | list }}", "[1, 2][2]"},
    {R"({{ [' a  b '.split(), 'a,b,c'.split(',', 1), 'a,b,c'.rsplit(',', 1), 'a\nb\n'.splitlines()] }})",
     "[['a', 'b'], ['a', 'b,c'], ['a,b', 'c'], ['a', 'b']]"},
    {"{{ ['xax'.strip('x'), ' a '.lstrip(), ' a '.rstrip(), '-'.join('ab'), 'éb'.find('b'), "
     "'aa'.count('a')] }}",
     "['a', 'a ', ' a', 'a-b', 1, 2]"},
    {"{{ ['ab'.startswith(('x', 'a')), 'ab'.endswith('a')] }}", "[True, False]"},
    {"{% set d = dict(a=1) %}{{ [d.get('a'), d.get('b'), d.get('b', 2), d.keys() | list, "
     "d.values() | list] }}",
     "[1, None, 2, ['a'], [1]]"},
    {"{{ {'items': {'a': 1}}.items.a }}{{ {'items': 2}['items'] }}", "2"},
    {"{{ strftime_now('%Y') | int > 2020 }} {{ tools is none }} {{ bos_token }}{{ "
     "add_generation_prompt }}",
     "True True <s>True"},
};

TEST(ChatTemplateTest, RendersEachConstructAsJinja2Does) {
  for (const auto& [source, expected] : kConstructs)
    EXPECT_EQ(render_template(source), expected) << source;
  EXPECT_EQ(render_template("\ufeff{% generation %}a{% endgeneration %}"), "a");
}

// Each expected text is that of transformers with continue_final_message=True.
TEST(ChatTemplateTest, FinalAssistantMessageIsContinued) {
  const auto render_chat = [](std::string_view content_expression,
                              const ChatOptions& options = {}) {
    const std::array<ChatMessage, 2> messages = {{{"user", "u"}, {"assistant", "One, "}}};
    const std::string source = fmt::format(
        "{{% for m in messages %}}<{{{{ m.role }}}}>{{{{ {} }}}}</>{{% endfor %}}"
        "{{{{ '<assistant>' if add_generation_prompt }}}}",
        content_expression);
    return ChatTemplate(source, "", "").render(messages, options);
  };
  EXPECT_EQ(render_chat("m.content"), "<user>u</><assistant>One, ");
  EXPECT_EQ(render_chat("m.content | trim"), "<user>u</><assistant>One,");
  EXPECT_EQ(render_chat("m.content", {.add_generation_prompt = false}),
            "<user>u</><assistant>One, </>");
  EXPECT_THAT([&] { render_chat("m.content if m.role == 'user'"); },
              FailsWith(ErrorCode::invalid_argument, "cannot be continued"));
}

TEST(ChatTemplateTest, SyntaxErrorReportsLineNumber) {
  const std::pair<std::string, const char*> cases[] = {
      {"\n{% if 1 %}", "line 2: 'endif' is missing"},
      {"{{ 'a }}", "unterminated string"},
      {"{{ 1 + }}", "expected a value"},
      {"{# a", "unterminated comment"},
      {"{% break %}", "outside a loop"},
      {"{% include '/etc/passwd' %}", "'include' is not a statement"},
      {"\xff", "not UTF-8"},
      {"{{ " + repeat_text("(", 10'000) + " }}", "nested more than"},
      {"{{ 1" + repeat_text("+1", 10'000) + " }}", "nested more than"},
      {"{{ " + repeat_text("not ", 10'000) + " }}", "nested more than"},
      {repeat_text("{% if 1 %}", 10'000), "nested more than"},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { render_template(entry.first); },
                FailsWith(ErrorCode::invalid_model, entry.second));
  }
}

TEST(ChatTemplateTest, SandboxRejectsHostAccessAndMutation) {
  const std::pair<const char*, const char*> cases[] = {
      {"\n\n{{ raise_exception('roles must alternate') }}", "line 3: roles must alternate"},
      {"{{ x.y }}", "'x' is undefined"},
      {"{{ ''.__class__.__mro__ }}", "'__class__' is undefined"},
      {"{{ messages.append(1) }}", "'append' is undefined"},
      {"{% set messages.a = 1 %}", "expected a namespace"},
      {"{{ 'a' + 1 }}", "expected a string"},
      {"{{ 1 // 0 }}", "division by zero"},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { render_template(entry.first); },
                FailsWith(ErrorCode::invalid_argument, entry.second));
  }
}

TEST(ChatTemplateTest, LimitsTimeSizeAndNesting) {
  const auto make_growing_template = [](std::string_view step) {
    return fmt::format(
        "{{% set n = namespace(v='ab') %}}{{% for _ in range(999) %}}{{% set n.v = {} %}}"
        "{{% endfor %}}{{{{ n.v }}}}",
        step);
  };
  const std::pair<std::string, const char*> cases[] = {
      {"{% set s = 'a' * 999999 %}{% for _ in range(99999) %}{{ 'b' in s }}{% endfor %}", "steps"},
      {make_growing_template("n.v + n.v"), "256.00 MiB"},
      {make_growing_template("[n.v]"), "nested"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested"},
      {"{{ range(10 ** 9) }}", "range is longer"},
      {"{{ 9 ** 999999999999 }}", "64 bits"},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { render_template(entry.first); },
                FailsWith(ErrorCode::limit_exceeded, entry.second));
  }
}

TEST(ChatTemplateTest, FindsTemplateInEachDirectoryFile) {
  const TemporaryDirectory directory;
  const ModelFile model = open_model_metadata(directory.get_path());
  EXPECT_EQ(find_chat_template(model), std::nullopt);
  write_file_atomically(directory / "chat_template.json", R"({"chat_template": "a"})");
  EXPECT_EQ(find_chat_template(model), "a");
  write_file_atomically(directory / "tokenizer_config.json", R"({"chat_template": [
      {"name": "tool_use", "template": "x"}, {"name": "default", "template": "b"}]})");
  EXPECT_EQ(find_chat_template(model), "b");
  write_file_atomically(directory / "chat_template.jinja", "c");
  EXPECT_EQ(find_chat_template(model), "c");
}

}  // namespace
}  // namespace temper
