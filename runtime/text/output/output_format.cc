#include "runtime/text/output/output_format.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/grammar/schema_grammar.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

using grammar::Expression;
using grammar::make_literal;
using Start = OutputFormat::Start;

constexpr std::string_view kSpaces = " \t\r\n";

// An empty list of properties allows any object, but is how a function without parameters is
// declared.
bool takes_no_arguments(const Tool& tool) {
  const JsonDocument document(tool.parameters, "the tool");
  const Json schema = document.get_root();
  if (schema.get_kind() != Json::Kind::object || schema["properties"].is_null()) return false;
  for (const Json keyword : schema) {
    const std::string_view name = keyword.get_key();
    const bool is_empty_list = (name == "properties" || name == "required") &&
                               keyword.get_kind() >= Json::Kind::list && keyword.size() == 0;
    if (!is_empty_list && name != "type" && name != "title" && name != "description" &&
        name != "$schema")
      return false;
  }
  return true;
}

class GrammarWriter {
 public:
  explicit GrammarWriter(const OutputFormat& format)
      : format_(format), syntax_(format.syntax), choice_(format.tool_choice) {}

  std::string write() && {
    if (!format_.schema.empty()) {
      const grammar::SchemaDocument document(format_.schema, "the format", /*is_strict=*/true);
      json_ = padding_ + " " + grammar::SchemaGrammar(rules_, document).add_root();
    }
    for (const Tool& tool : format_.tools) {
      const bool is_chosen =
          choice_.names.empty() || std::ranges::count(choice_.names, tool.name) > 0;
      if (is_chosen && choice_.mode != ToolChoice::Mode::none) {
        arguments_.emplace_back(tool.name, add_arguments(tool));
      }
    }
    const std::string root = syntax_.is_harmony ? add_harmony_turn() : add_turn();
    return std::move(rules_).finish(root);
  }

 private:
  bool allows_content() const { return choice_.mode != ToolChoice::Mode::required; }

  // Returns an expression for the markup `text`, in which whitespace is optional.
  std::string make_markup(std::string_view text) const {
    std::string expression(grammar::kEmptyLiteral);
    while (!text.empty()) {
      const size_t word_size = std::min(text.find_first_of(kSpaces), text.size());
      // Some templates omit the comma between the objects of a list, which a model writes.
      const size_t size = std::min(word_size, std::min(text.find("}{"), text.size()) + 1);
      const std::string_view word = text.substr(0, size);
      text.remove_prefix(std::min(text.find_first_not_of(kSpaces, size), text.size()));
      expression += " " + make_literal(word);
      const bool is_between_objects = word.ends_with('}') && text.starts_with('{');
      if (is_between_objects) expression += R"( ","?)";
      if (is_between_objects || word.data() + size != text.data()) expression += " " + padding_;
    }
    return expression;
  }

  std::string add_arguments(const Tool& tool) {
    const grammar::SchemaDocument document(
        tool.parameters, fmt::format("the tool '{}'", make_printable(tool.name)), tool.is_strict);
    grammar::SchemaGrammar values(rules_, document);
    std::string object = values.add_root(grammar::kObject);
    if (!syntax_.calls || !syntax_.calls->parameters)
      return takes_no_arguments(tool) ? R"("{}")" : object;

    const auto& [begin, after_key, end] = *syntax_.calls->parameters;
    const grammar::Conjunction schemas = grammar::flatten({document.get_root()});
    const grammar::ValueConstraints constraints = grammar::merge_constraints(schemas);
    if (constraints.values || !constraints.property_count.is_unbounded() ||
        std::ranges::any_of(schemas, [](const auto* schema) { return !schema->choices.empty(); })) {
      document.report_unenforceable("anyOf",
                                    "(nor oneOf, enum or a property count) at the top level");
    }
    std::string body(grammar::kEmptyLiteral);
    for (const std::string_view name : grammar::list_property_names(schemas)) {
      const Expression value =
          add_parameter_value(values, grammar::get_property_schemas(schemas, name));
      if (!value) continue;
      body += fmt::format(
          " ({} {} {} {}){}", padding_, make_literal(fmt::format("{}{}{}", begin, name, after_key)),
          *value, make_literal(end), std::ranges::count(constraints.required, name) > 0 ? "" : "?");
    }
    return rules_.add_rule(body);
  }

  Expression add_parameter_value(grammar::SchemaGrammar& values,
                                 const grammar::Conjunction& schemas) {
    if (!is_raw_parameter(schemas)) return values.add_value(schemas);
    const std::string end_tag(unicode::trim_start(syntax_.calls->parameters->end));
    values.set_raw_text_rule(rules_.add_text_without({&end_tag, 1}));
    return values.add_value(schemas, grammar::kAnyType, grammar::StringEncoding::raw);
  }

  // Returns an expression for what follows the opening of the first call, given `first_call`,
  // which matches up to the end of its arguments.
  std::string add_calls(const std::string& first_call) {
    const CallSyntax& calls = *syntax_.calls;
    std::string body = first_call;
    if (calls.separator && choice_.allows_parallel_calls) {
      body += fmt::format(" ({} {})*", make_markup(*calls.separator), add_any_call());
    }
    return rules_.add_rule(fmt::format("{} {} {}", body, make_markup(calls.closing), padding_));
  }

  std::string add_any_call() {
    std::vector<Expression> alternatives;
    alternatives.reserve(arguments_.size());
    for (const auto& [name, arguments] : arguments_) {
      alternatives.emplace_back(fmt::format("{} {} {}", make_literal(name),
                                            make_markup(syntax_.calls->after_name), arguments));
    }
    return rules_.add_choice(alternatives).value_or("");
  }

  // Returns each trigger of a call, with the rule for what follows it.
  std::map<std::string, std::string> add_triggered_calls() {
    std::map<std::string, std::string> triggered;
    if (arguments_.empty()) return triggered;
    const CallSyntax& calls = *syntax_.calls;
    if (const std::string tag = calls.get_tag(); !tag.empty()) {
      triggered[tag] = add_calls(fmt::format(
          "{} {}", make_markup(calls.openings.front().substr(tag.size())), add_any_call()));
      return triggered;
    }
    for (const auto& [name, arguments] : arguments_) {
      const std::vector<std::string> triggers = calls.get_triggers(name);
      const size_t used_size =
          triggers.front().size() - calls.openings.front().size() - name.size();
      const std::string rule =
          add_calls(make_markup(calls.after_name.substr(used_size)) + " " + arguments);
      for (const std::string& trigger : triggers) triggered[trigger] = rule;
    }
    return triggered;
  }

  // Returns a rule for free text that may end in one of `triggered`, and has no other call.
  std::string add_free_text(const std::map<std::string, std::string>& triggered) {
    std::vector<std::string> excluded;
    for (const Tool& tool : format_.tools) {
      for (std::string& trigger : syntax_.calls->get_triggers(tool.name)) {
        if (!triggered.contains(trigger) && std::ranges::count(excluded, trigger) == 0) {
          excluded.push_back(std::move(trigger));
        }
      }
    }
    if (may_begin_thinking()) excluded.push_back(syntax_.thinking_begin);
    std::string pairs;
    for (const auto& [trigger, rule] : triggered)
      pairs += fmt::format("({}, {}), ", make_literal(trigger), rule);
    return rules_.add_rule(fmt::format("TagDispatch({}loop_after_dispatch=false, excludes={})",
                                       pairs, grammar::make_tuple(excluded)));
  }

  bool may_begin_thinking() const {
    return syntax_.supports_thinking() && format_.start == Start::turn;
  }

  std::string add_turn() {
    const std::map<std::string, std::string> triggered = add_triggered_calls();
    std::vector<Expression> bodies;
    if (allows_content()) bodies.emplace_back(json_ ? *json_ : add_free_text(triggered));
    if (json_ || !allows_content()) {
      for (const auto& [trigger, rule] : triggered) {
        bodies.emplace_back(fmt::format("{} {} {}", padding_, make_literal(trigger), rule));
      }
    }
    std::string body = rules_.add_choice(bodies).value_or("");
    if (format_.start != Start::thinking && !(may_begin_thinking() && format_.allows_thinking))
      return body;
    const std::string thoughts = rules_.add_text_without({&syntax_.thinking_end, 1}) + " " +
                                 make_literal(syntax_.thinking_end);
    if (format_.start == Start::thinking) return thoughts + " " + body;
    return fmt::format("({} {} {})? {}", padding_, make_literal(syntax_.thinking_begin), thoughts,
                       body);
  }

  std::string add_harmony_turn() {
    using namespace harmony;
    const std::string text = rules_.add_text_without(std::array{
        std::string(kEnd), std::string(kChannel), std::string(kMessage), std::string("<|start|>")});
    std::string answer = json_.value_or(text);
    if (format_.start == Start::content && allows_content()) return answer;
    const auto make_header = [](std::string_view channel) {
      return make_literal(fmt::format("{}{}{}", kChannel, channel, kMessage));
    };
    const std::string next = make_literal(fmt::format("{}{}", kEnd, kStart));
    std::vector<Expression> endings;
    if (allows_content()) {
      endings.emplace_back(
          fmt::format(
              "{} {}", make_literal(fmt::format("{}final", kChannel)),
              json_ ? fmt::format("{}? ", make_literal(fmt::format(" {}json", kConstrain))) : "") +
          make_literal(kMessage) + " " + answer);
    }
    const std::string channel =
        fmt::format(R"({} ("commentary" | "analysis"))", make_literal(kChannel));
    for (const auto& [name, arguments] : arguments_) {
      const std::string recipient = make_literal(fmt::format(" {}{}", kRecipient, name));
      endings.emplace_back(fmt::format(R"(({0} {1} | {1} {0}) ((" " | " "? {2}) "json")? {3} {4})",
                                       channel, recipient, make_literal(kConstrain),
                                       make_literal(kMessage), arguments));
    }
    std::string turn;
    if (format_.start != Start::turn) {
      turn = fmt::format("{} {} ", text, next);
    } else if (format_.allows_thinking) {
      turn = fmt::format("({} {} {})? ", make_header("analysis"), text, next);
    }
    // A preamble, which announces a call, is content.
    if (!json_ && allows_content())
      turn += fmt::format("({} {} {})? ", make_header("commentary"), text, next);
    return turn + rules_.add_choice(endings).value_or("");
  }

  const OutputFormat& format_;
  const OutputSyntax& syntax_;
  const ToolChoice& choice_;
  grammar::RuleSet rules_;
  const std::string padding_ = rules_.add_rule(R"([ \t\n]{0,4})");
  Expression json_;
  std::vector<std::pair<std::string, std::string>> arguments_;  // Of each tool that may be called.
};

}  // namespace

std::string make_output_grammar(const OutputFormat& format) {
  return format.schema.empty() && format.tools.empty() ? "" : GrammarWriter(format).write();
}

std::string list_markup(const OutputFormat& format) {
  using namespace harmony;
  const OutputSyntax& syntax = format.syntax;
  if (syntax.is_harmony)
    return fmt::format("{}{}{}{}{}", kStart, kChannel, kConstrain, kMessage, kEnd);
  std::string markup = syntax.thinking_begin + syntax.thinking_end;
  if (format.tools.empty() || !syntax.calls) return markup;
  const CallSyntax& calls = *syntax.calls;
  const auto [begin, after_key, end] = calls.parameters.value_or(ParameterSyntax());
  return fmt::format("{} {} {} {} {} {} {} {}", markup, calls.openings.front(), calls.after_name,
                     calls.separator.value_or(""), calls.closing, begin, after_key, end);
}

bool is_raw_parameter(const grammar::Conjunction& schemas) {
  return (grammar::get_possible_types(schemas) & ~grammar::kNull) == grammar::kString;
}

}  // namespace temper
