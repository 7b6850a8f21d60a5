#include "runtime/text/grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/unicode.h"

namespace temper::grammar {
namespace {

constexpr int32_t kMaxCodePoint = 0x10ffff;
constexpr int kMaxDepth = 32;
constexpr int64_t kMaxRepetitionCount = 100'000;

// The characters of a class in every dialect, and those in at least one.
struct CharacterClass {
  static CharacterClass from_set(const CharacterSet& set) { return {set, set}; }
  CharacterClass negate() const { return {get_complement(possible), get_complement(certain)}; }

  CharacterSet certain;
  CharacterSet possible;
};

CharacterClass get_named_class(char letter) {
  if (letter == 's') {
    return {{{'\t', '\r'}, {' ', ' '}},
            {{'\t', '\r'},
             {0x1c, ' '},
             {0x85, 0x85},
             {0xa0, 0xa0},
             {0x1680, 0x1680},
             {0x2000, 0x200a},
             {0x2028, 0x2029},
             {0x202f, 0x202f},
             {0x205f, 0x205f},
             {0x3000, 0x3000},
             {0xfeff, 0xfeff}}};
  }
  CharacterClass result = CharacterClass::from_set(
      letter == 'd' ? CharacterSet{{'0', '9'}}
                    : CharacterSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  // The first digit outside ASCII is U+0660, and the first letter U+00AA.
  result.possible.emplace_back(letter == 'd' ? 0x660 : 0xaa, kMaxCodePoint);
  return result;
}

class RegexParser {
 public:
  explicit RegexParser(std::string_view pattern) : rest_(pattern) {}

  Regex parse() {
    Regex regex = parse_choice(0);
    if (!rest_.empty()) throw_unsupported();
    return regex;
  }

 private:
  [[noreturn]] void throw_unsupported() const {
    if (rest_.empty()) fail(ErrorCode::unsupported, "because it ends unexpectedly");
    fail(ErrorCode::unsupported, "at '{}'", make_printable(rest_.substr(0, 12)));
  }

  bool consume(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  int32_t consume_character() {
    if (rest_.empty()) throw_unsupported();
    const auto [code, size] = unicode::decode_first_character(rest_);
    rest_.remove_prefix(size);
    return code;
  }

  std::optional<int64_t> consume_number(int base = 10, size_t max_size = 9) {
    uint32_t number = 0;
    const std::string_view digits = rest_.substr(0, max_size);
    const auto [end, error] =
        std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    if (error != std::errc()) return std::nullopt;
    rest_.remove_prefix(static_cast<size_t>(end - rest_.data()));
    return number;
  }

  Regex parse_choice(int depth) {
    if (depth > kMaxDepth) throw_unsupported();
    Regex choice{.kind = Regex::Kind::choice};
    do {
      std::vector<Regex>& sequence = choice.children.emplace_back().children;
      if (depth == 0 && consume("^")) sequence.push_back({.kind = Regex::Kind::start_anchor});
      while (!rest_.empty() && !rest_.starts_with('|') && !rest_.starts_with(')')) {
        if (depth == 0 && (rest_ == "$" || rest_.starts_with("$|")) && consume("$")) {
          sequence.push_back({.kind = Regex::Kind::end_anchor});
        } else {
          sequence.push_back(parse_atom(depth));
          sequence.back().count = parse_quantifier();
        }
      }
    } while (consume("|"));
    return choice;
  }

  Regex parse_atom(int depth) {
    if (consume("(?:") || (!rest_.starts_with("(?") && consume("("))) {
      Regex group = parse_choice(depth + 1);
      if (!consume(")")) throw_unsupported();
      return group;
    }
    if (rest_.find_first_of("(^$*+?") == 0) throw_unsupported();
    Regex atom{.kind = Regex::Kind::characters};
    if (consume(".")) {
      atom.characters = get_complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    } else {
      atom.characters = (consume("[") ? parse_brackets() : parse_member()).certain;
    }
    return atom;
  }

  CountRange parse_quantifier() {
    CountRange count;
    if (consume("+")) {
      count.min = 1;
    } else if (consume("?")) {
      count.max = 1;
    } else if (consume("{")) {
      const std::optional<int64_t> min = consume_number();
      count = {min.value_or(0), consume(",") ? consume_number() : min};
      if (!min || count.is_empty() || count.max.value_or(*min) > kMaxRepetitionCount ||
          !consume("}")) {
        throw_unsupported();
      }
    } else if (!consume("*")) {
      return {1, 1};
    }
    consume("?");  // A lazy quantifier matches the same strings.
    return count;
  }

  CharacterClass parse_brackets() {
    const bool is_negated = consume("^");
    if (rest_.starts_with(']')) throw_unsupported();  // Dialects differ.
    CharacterClass result;
    while (!consume("]")) {
      CharacterClass member = parse_member();
      if (member.possible.size() == 1 && !rest_.starts_with("-]") && consume("-")) {
        const CharacterSet last = parse_member().possible;
        if (last.size() != 1 || last[0].first < member.possible[0].first) throw_unsupported();
        member = CharacterClass::from_set({{member.possible[0].first, last[0].first}});
      }
      std::ranges::copy(member.certain, std::back_inserter(result.certain));
      std::ranges::copy(member.possible, std::back_inserter(result.possible));
    }
    return is_negated ? result.negate() : result;
  }

  // Parses a character, or a class such as \d, whose `possible` has several ranges.
  CharacterClass parse_member() {
    int32_t code = consume_character();
    if (code != '\\') return CharacterClass::from_set({{code, code}});
    const std::string_view escape(rest_.data() - 1, rest_.size() + 1);
    code = consume_character();
    const char letter = code < 0x80 && std::isalnum(code) != 0 ? static_cast<char>(code) : '\0';
    if (letter == 'd' || letter == 'w' || letter == 's') return get_named_class(letter);
    if (letter == 'D' || letter == 'W' || letter == 'S') {
      return get_named_class(static_cast<char>(std::tolower(letter))).negate();
    }
    if (const size_t index = std::string_view("tnvfr").find(letter); index != std::string::npos) {
      code = '\t' + static_cast<int32_t>(index);
    } else if (letter != '\0') {
      const size_t digit_count = letter == 'x' ? 2 : 4;
      code = static_cast<int32_t>(consume_number(16, digit_count).value_or(0));
      if ((letter != 'x' && letter != 'u') || escape.size() - rest_.size() != digit_count + 2) {
        rest_ = escape;
        throw_unsupported();
      }
    }
    return CharacterClass::from_set({{code, code}});
  }

  std::string_view rest_;
};

}  // namespace

CharacterSet get_complement(CharacterSet set) {
  set.emplace_back(0xd800, 0xdfff);
  set.emplace_back(kMaxCodePoint + 1, kMaxCodePoint + 1);
  std::ranges::sort(set);
  CharacterSet complement;
  int32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) complement.emplace_back(next, first - 1);
    next = std::max(next, last + 1);
  }
  return complement;
}

Regex parse_regex(std::string_view pattern) { return RegexParser(pattern).parse(); }

}  // namespace temper::grammar
