#include "runtime/text/grammar/ebnf.h"

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace temper::grammar {

std::string make_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') literal += '\\';
    if (static_cast<uint8_t>(byte) < ' ') {
      literal += fmt::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      literal += byte;
    }
  }
  return literal + '"';
}

Expression make_choice(std::span<const Expression> alternatives) {
  std::string choice;
  for (const Expression& alternative : alternatives) {
    if (alternative) choice.append(choice.empty() ? "(" : " | ").append(*alternative);
  }
  return choice.empty() ? Expression() : choice + ")";
}

std::string make_repetition(std::string_view expression, int64_t min_count,
                            std::optional<int64_t> max_count) {
  if (max_count == 0) return std::string(kEmptyLiteral);
  if (!max_count && min_count == 0) return fmt::format("({})*", expression);
  return fmt::format("({}){{{},{}}}", expression, min_count,
                     max_count ? std::to_string(*max_count) : "");
}

std::string make_tuple(std::span<const std::string> texts) {
  std::string tuple = "(";
  for (const std::string& text : texts) tuple += make_literal(text) + ",";
  return tuple + ")";
}

std::string RuleSet::add_rule(const std::string& body) {
  const auto [entry, is_new] = names_.try_emplace(body);
  if (is_new) define_rule(entry->second = reserve_name(), body);
  return entry->second;
}

Expression RuleSet::add_choice(std::span<const Expression> alternatives) {
  const Expression choice = make_choice(alternatives);
  return choice ? add_rule(*choice) : choice;
}

std::string RuleSet::add_recursive_rule(
    const std::function<std::string(const std::string&)>& make_body, bool is_shareable) {
  std::string name = reserve_name();
  if (is_shareable) {
    const auto [entry, is_new] = names_.try_emplace(make_body("self"), name);
    if (!is_new) return entry->second;
  }
  define_rule(name, make_body(name));
  return name;
}

std::string RuleSet::reserve_name() { return fmt::format("r{}", name_count_++); }

void RuleSet::define_rule(std::string_view name, std::string_view body) {
  text_.append(name).append(" ::= ").append(body).append("\n");
  if (text_.size() > kMaxBytes) {
    fail(ErrorCode::limit_exceeded, "the schema needs a grammar of more than {}",
         format_bytes(kMaxBytes));
  }
}

std::string RuleSet::add_whitespace() { return add_rule(R"("" | " " | "\n" [ \t]{0,32})"); }

std::string RuleSet::add_text_without(std::span<const std::string> excluded) {
  return add_rule(fmt::format("TagDispatch(excludes={})", make_tuple(excluded)));
}

std::string RuleSet::finish(std::string_view root_body) && {
  define_rule("root", root_body);
  return std::move(text_);
}

}  // namespace temper::grammar
