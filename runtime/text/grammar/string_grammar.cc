// XGrammar caches a mask for each state of a rule, and checks at run time only the tokens that go
// past the rule's end. So the rules here are right-linear: each one includes the rest of the
// string. A repetition of a one-character rule would have nearly every token checked, in about 60
// ms.
#include "runtime/text/grammar/string_grammar.h"

#include <algorithm>
#include <array>
#include <map>

#include "runtime/base/error.h"
#include "runtime/formats/json_writer.h"
#include "runtime/text/grammar/regex.h"
#include "runtime/text/unicode.h"

namespace temper::grammar {
namespace {

constexpr int64_t kMaxLength = 1'000'000'000;  // Lengths saturate here.

enum class Notation : uint8_t { ebnf, regex };

// Returns the class of the characters of `set` that are not in `excluded`.
Expression make_class(const CharacterSet& set, CharacterSet excluded,
                      Notation notation = Notation::ebnf) {
  std::ranges::copy(get_complement(set), std::back_inserter(excluded));
  std::string ranges;
  for (const auto& [first, last] : get_complement(excluded)) {
    ranges += notation == Notation::ebnf ? fmt::format("\\U{:08x}-\\U{:08x}", first, last)
                                         : fmt::format("\\u{{{:x}}}-\\u{{{:x}}}", first, last);
  }
  return ranges.empty() ? Expression() : "[" + ranges + "]";
}

CharacterSet get_escaped_characters() { return {{0, 0x1f}, {'"', '"'}, {'\\', '\\'}}; }

// Returns the alternatives for one character of `set` in `encoding`.
std::vector<Expression> list_characters(const CharacterSet& set, StringEncoding encoding,
                                        Notation notation) {
  if (encoding == StringEncoding::raw) return {make_class(set, {{'<', '<'}}, notation)};
  std::vector<Expression> alternatives = {make_class(set, get_escaped_characters(), notation)};
  for (const auto& [first, last] : get_escaped_characters()) {
    for (int32_t code = first; code <= last; ++code) {
      const auto has_code = [&](const auto& range) {
        return range.first <= code && code <= range.second;
      };
      if (std::ranges::none_of(set, has_code)) continue;
      const std::string quoted = JsonText(std::string(1, static_cast<char>(code))).get_text();
      const std::string escape = quoted.substr(1, quoted.size() - 2);
      // A wide class does not need the rare control characters, which are most of its escapes.
      if (escape.size() > 2 && alternatives.front()) continue;
      alternatives.emplace_back(notation == Notation::ebnf
                                    ? make_literal(escape)
                                    : unicode::replace_all(escape, "\\", "\\\\"));
    }
  }
  return alternatives;
}

class RegexWriter {
 public:
  RegexWriter(RuleSet& rules, StringEncoding encoding) : rules_(rules), encoding_(encoding) {}

  // Returns an expression for a match of `regex`, followed by `next`.
  Expression add_match(const Regex& regex, const std::string& next) {
    constexpr int64_t kMaxUnrolledCount = 128;
    constexpr int64_t kMinBudgetCount = 8;
    const auto [min, max] = regex.count;
    const int64_t optional_count = max.value_or(min) - min;
    const bool has_budget =
        regex.kind == Regex::Kind::characters && optional_count >= kMinBudgetCount;
    if (min > kMaxUnrolledCount || (optional_count > kMaxUnrolledCount && !has_budget)) {
      const Expression once = add_once(regex, std::string(kEmptyLiteral));
      if (!once) return min == 0 ? Expression(next) : std::nullopt;
      return rules_.add_rule(make_repetition(*once, min, max) + " " + next);
    }
    Expression tail = next;
    if (has_budget) {
      tail = add_budget(regex.characters, optional_count) + " " + next;
    } else if (!max) {
      tail = add_loop(regex, next);
    } else {
      for (int64_t index = 0; tail && index < optional_count; ++index) {
        tail = rules_.add_choice(std::array{add_once(regex, *tail), Expression(next)});
      }
    }
    for (int64_t index = 0; tail && index < min; ++index) tail = add_once(regex, *tail);
    return tail;
  }

 private:
  // Returns a rule for at most `count` characters of `set`. Unlike a repetition, XGrammar's budget
  // needs only one mask. It counts the characters of escapes too, so it never allows too many.
  std::string add_budget(const CharacterSet& set, int64_t count) {
    const Expression character = make_choice(list_characters(set, encoding_, Notation::regex));
    if (!character) return std::string(kEmptyLiteral);
    const std::string pattern = unicode::replace_all(*character, " ", "") + "*";
    std::string name = rules_.reserve_name();
    rules_.define_rule(fmt::format("{}[max_chars={}]", name, count),
                       fmt::format("Regex({})", make_literal(pattern)));
    return name;
  }

  // Like add_match(), for any number of repetitions.
  std::string add_loop(const Regex& regex, const std::string& next) {
    const auto make_body = [&](const std::string& name) {
      std::vector<Expression> alternatives = list_alternatives(regex, name);
      alternatives.emplace_back(next);
      return make_choice(alternatives).value_or("");
    };
    return rules_.add_recursive_rule(make_body,
                                     /*is_shareable=*/regex.kind == Regex::Kind::characters);
  }

  // Like add_match(), for one repetition.
  Expression add_once(const Regex& regex, const std::string& next) {
    return rules_.add_choice(list_alternatives(regex, next));
  }

  std::vector<Expression> list_alternatives(const Regex& regex, const std::string& next) {
    std::vector<Expression> alternatives;
    if (regex.kind == Regex::Kind::characters) {
      alternatives = list_characters(regex.characters, encoding_, Notation::ebnf);
      for (Expression& alternative : alternatives) {
        if (alternative) *alternative += " " + next;
      }
    } else if (regex.kind == Regex::Kind::choice) {
      for (const Regex& child : regex.children) alternatives.push_back(add_match(child, next));
    } else {
      Expression& tail = alternatives.emplace_back(next);
      for (size_t index = regex.children.size(); tail && index-- > 0;)
        tail = add_match(regex.children[index], *tail);
    }
    return alternatives;
  }

  RuleSet& rules_;
  StringEncoding encoding_;
};

struct Lengths {
  int64_t min = 0;
  int64_t max = 0;
};

// Returns the lengths of one repetition of `regex`, or of all of them.
Lengths get_lengths(const Regex& regex, bool is_repeated = true) {
  Lengths total;
  if (regex.kind == Regex::Kind::characters) total = {1, 1};
  if (regex.kind == Regex::Kind::choice) total = {kMaxLength, 0};
  for (const Regex& child : regex.children) {
    const auto [min, max] = get_lengths(child);
    total = regex.kind == Regex::Kind::choice
                ? Lengths{std::min(total.min, min), std::max(total.max, max)}
                : Lengths{total.min + min, total.max + max};
  }
  const CountRange count = is_repeated ? regex.count : CountRange{1, 1};
  return {std::min(kMaxLength, std::min(kMaxLength, total.min) * count.min),
          std::min(kMaxLength, std::min(kMaxLength, total.max) * count.max.value_or(kMaxLength))};
}

// Restricts the repetitions in `sequence` so that each match has a length in `length`. Returns
// false unless that needs a change to at most one repetition, of single characters.
bool restrict_length(Regex& sequence, const CountRange& length) {
  const Lengths total = get_lengths(sequence);
  if (length.contains(total.min) && length.contains(total.max)) return true;
  for (Regex& element : sequence.children) {
    if (const Lengths unit = get_lengths(element, false); unit.min != 1 || unit.max != 1) continue;
    const CountRange count = std::exchange(element.count, {0, 0});
    const Lengths rest = get_lengths(sequence);
    element.count = count;
    CountRange restricted{length.min - rest.min};
    if (length.max) restricted.max = *length.max - rest.max;
    restricted.intersect(count);
    if (restricted.is_empty()) continue;
    element.count = restricted;
    return true;
  }
  return false;
}

// Returns the strings that contain a match of `pattern`, and have a length in `length`.
Regex make_string_regex(std::string_view keyword, std::string_view pattern,
                        const CountRange& length, const SchemaDocument& document) {
  const Regex padding{
      .kind = Regex::Kind::characters, .characters = get_complement({}), .count = {}};
  Regex regex;
  try {
    regex = parse_regex(pattern);
  } catch (const Error& error) {
    document.report_unenforceable(keyword, error.what());
    regex = parse_regex("^");
  }
  for (Regex& sequence : regex.children) {
    Regex padded = sequence;
    std::vector<Regex>& elements = padded.children;
    if (elements.empty() || elements.back().kind != Regex::Kind::end_anchor) {
      elements.push_back(padding);
    }
    Regex end_padded = padded;
    if (elements.front().kind != Regex::Kind::start_anchor)
      elements.insert(elements.begin(), padding);
    if (restrict_length(padded, length)) {
      sequence = std::move(padded);
    } else if (restrict_length(end_padded, length)) {
      sequence = std::move(end_padded);
    } else if (!restrict_length(sequence, length)) {
      document.report_unenforceable(length.max ? "maxLength" : "minLength",
                                    fmt::format("together with this '{}'", keyword));
    }
  }
  return regex;
}

std::string add_any_json_string(RuleSet& rules) {
  // Surrogates occur only in pairs.
  const std::string escape = rules.add_rule(
      R"(["\\/bfnrt] | "u" ([0-9a-ce-fA-CE-F] [0-9a-fA-F] | [dD] [0-7] | )"
      R"([dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F]) [0-9a-fA-F] [0-9a-fA-F])");
  const auto make_body = [&](const std::string& name) {
    return fmt::format(R"("\"" | {1} {0} | "\\" {2} {0})", name,
                       make_class(get_complement({}), get_escaped_characters()).value_or(""),
                       escape);
  };
  return R"("\"" )" + rules.add_recursive_rule(make_body, /*is_shareable=*/true);
}

// Returns the rest of a string, after its opening quote, that is none of `excluded`.
std::string add_suffix_except(RuleSet& rules, std::span<const std::string_view> excluded,
                              const std::string& any_suffix, int depth) {
  constexpr int kMaxDepth = 64;  // A longer common prefix with an excluded string is not allowed.
  std::map<int32_t, std::vector<std::string_view>> suffixes;
  CharacterSet first_characters = get_escaped_characters();
  for (const std::string_view text : excluded) {
    if (text.empty()) continue;
    const auto [code, size] = unicode::decode_first_character(text);
    suffixes[code].push_back(text.substr(size));
    first_characters.emplace_back(code, code);
  }
  std::string body = make_class(get_complement({}), first_characters).value_or("") + any_suffix;
  if (std::ranges::count(excluded, "") == 0) body += R"( | "\"")";
  for (const auto& [code, rest] : suffixes) {
    const Expression character = make_class({{code, code}}, get_escaped_characters());
    if (!character || depth == kMaxDepth) continue;
    body +=
        fmt::format(" | {} {}", *character, add_suffix_except(rules, rest, any_suffix, depth + 1));
  }
  return rules.add_rule(body);
}

}  // namespace

Expression add_string(RuleSet& rules, const ValueConstraints& constraints, StringEncoding encoding,
                      const SchemaDocument& document) {
  const auto& patterns = constraints.patterns;
  if (constraints.length.is_empty()) return std::nullopt;
  const bool is_json = encoding == StringEncoding::json;
  if (is_json && patterns.empty() && constraints.length.is_unbounded()) {
    return add_any_json_string(rules);
  }
  if (patterns.size() > 1) {
    document.report_unenforceable(patterns[0].first,
                                  fmt::format("together with this '{}'", patterns[1].first));
  }
  const auto [keyword, pattern] =
      patterns.empty() ? std::pair<std::string_view, std::string_view>("", "^") : patterns.front();
  const Expression body =
      RegexWriter(rules, encoding)
          .add_match(make_string_regex(keyword, pattern, constraints.length, document),
                     make_literal(is_json ? "\"" : ""));
  return body && is_json ? R"("\"" )" + *body : body;
}

std::string add_string_except(RuleSet& rules, std::span<const std::string_view> excluded) {
  const std::string any_suffix = rules.add_rule(
      make_class(get_complement({}), get_escaped_characters()).value_or("") + R"(* "\"")");
  return R"("\"" )" + add_suffix_except(rules, excluded, " " + any_suffix, 0);
}

std::optional<std::string_view> find_format_pattern(std::string_view name) {
  static const std::map<std::string_view, std::string> patterns = [] {
    // February 29 is in the years that are multiples of 4, and not of 100 unless of 400.
    const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
    const std::string date =
        R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
        R"((0[13578]|1[02])-31)|([1-9]\d)" +
        fourth + "|([2468][048]|[13579][26])00)-02-29)";
    const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
    const std::string time = minute + R"(:[0-5]\d(\.\d{1,6})?(Z|[+-])" + minute + ")";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string label = "[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,20}){0,2}";
    const std::string host = "(" + label + R"(\.){0,3}[a-zA-Z]{2,20})";
    const std::string email = R"([\w+-]+(\.[\w+-]+)*@)" + label + R"(\.)" + host;
    const std::string path = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})*)";
    const std::string uri = "[a-z][a-z0-9+.-]*:(//(" + host + "|" + octet + R"((\.)" + octet +
                            R"(){3})?(:\d{1,4})?([/?])" + path + R"()?|\w)" + path + ")(#" + path +
                            ")?";
    const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
    std::map<std::string_view, std::string> result = {
        {"date", date},
        {"time", time},
        {"date-time", date + "T" + time},
        {"duration",
         R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + clock + ")?|" + clock + R"(|\d+W))"},
        {"email", email},
        {"idn-email", email},
        {"hostname", host},
        {"idn-hostname", host},
        {"ipv4", octet + R"((\.)" + octet + "){3}"},
        {"ipv6",
         "([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(([0-9a-f]{1,4}:){1,3}|:):"
         "([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,3})?"},
        {"uri", uri},
        {"iri", uri},
        {"uuid", "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"},
        {"json-pointer", "(/([^~]|~[01])*)?"}};
    for (auto& entry : result) entry.second = "^(" + entry.second + ")$";
    for (const char* other :
         {"uri-reference", "iri-reference", "uri-template", "relative-json-pointer", "regex"}) {
      result[other] = "";
    }
    return result;
  }();
  const auto found = patterns.find(name);
  return found == patterns.end() ? std::nullopt : std::optional<std::string_view>(found->second);
}

}  // namespace temper::grammar
