// Writes a context-free grammar in XGrammar's EBNF.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace temper::grammar {

// An EBNF expression that can be an element of a sequence, or nullopt for the empty language.
using Expression = std::optional<std::string>;

inline constexpr std::string_view kEmptyLiteral = R"("")";

// Returns the literal that matches `text`, which must be valid UTF-8.
std::string make_literal(std::string_view text);
// Returns the alternation of those of `alternatives` that are set.
Expression make_choice(std::span<const Expression> alternatives);
// Returns from `min_count` to `max_count` repetitions of `expression`. Unset is unbounded.
std::string make_repetition(std::string_view expression, int64_t min_count,
                            std::optional<int64_t> max_count);

class RuleSet {
 public:
  static constexpr size_t kMaxBytes = size_t{1} << 20;

  // Returns the name of a rule for `body`. Equal bodies share a rule.
  std::string add_rule(const std::string& body);
  Expression add_choice(std::span<const Expression> alternatives);
  // Returns the name of a rule whose body is `make_body(name)`. Equal rules are shared if
  // `is_shareable`, for which `make_body` must not add rules that use the name.
  std::string add_recursive_rule(const std::function<std::string(const std::string&)>& make_body,
                                 bool is_shareable);
  // Returns a new name, so that a rule can be used before define_rule().
  std::string reserve_name();
  // Throws `limit_exceeded` if the grammar exceeds kMaxBytes.
  void define_rule(std::string_view name, std::string_view body);

  // Returns a rule for bounded JSON whitespace: nothing, a space, or a newline and its indentation.
  std::string add_whitespace();
  // Returns a rule for any text that contains none of `excluded`.
  std::string add_text_without(std::span<const std::string> excluded);

  std::string finish(std::string_view root_body) &&;

 private:
  std::string text_;
  std::map<std::string, std::string> names_;  // By body.
  size_t name_count_ = 0;
};

// Returns `texts` as the tuple argument of a macro.
std::string make_tuple(std::span<const std::string> texts);

}  // namespace temper::grammar
