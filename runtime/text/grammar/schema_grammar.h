// Converts a JSON Schema to grammar rules. The conversion is sound: every sentence validates. It is
// not complete: properties are in the schema's order, and whitespace and digits are bounded.
#pragma once

#include <compare>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "runtime/text/grammar/ebnf.h"
#include "runtime/text/grammar/schema.h"
#include "runtime/text/grammar/string_grammar.h"

namespace temper::grammar {

// Returns a superset of the types of the values that satisfy `schemas`.
TypeSet get_possible_types(const Conjunction& schemas);

class SchemaGrammar {
 public:
  SchemaGrammar(RuleSet& rules, const SchemaDocument& document)
      : rules_(rules), document_(document) {}

  // Returns an expression for the values that satisfy `schemas` and have one of `types`. `encoding`
  // applies if the value itself is a string.
  Expression add_value(const Conjunction& schemas, TypeSet types = kAnyType,
                       StringEncoding encoding = StringEncoding::json);
  // Like add_value() for the document's root. Throws `invalid_argument` if nothing satisfies it.
  std::string add_root(TypeSet types = kAnyType);
  // Sets the rule for a raw string without constraints.
  void set_raw_text_rule(std::string rule) { raw_text_rule_ = std::move(rule); }

 private:
  // The values that satisfy `schemas`. They already include a branch of each of `decided`.
  struct Query {
    auto operator<=>(const Query&) const = default;

    Conjunction schemas;
    TypeSet types;
    StringEncoding encoding;
    std::set<const Choice*> decided = {};
  };
  struct Entry {
    Expression name;
    bool is_finished = false;
    bool is_recursive = false;
  };
  struct Member {
    Expression expression;
    bool is_required;
  };

  Expression add_query(const Query& query);
  Expression add_branches(const Query& query, const Choice& choice);
  Expression add_types(const Query& query);
  Expression add_listed_values(const Query& query, const ValueConstraints& constraints);
  Expression add_array(const Conjunction& schemas, const ValueConstraints& constraints);
  Expression add_distinct_items(const Conjunction& items, const CountRange& count);
  Expression add_object(const Conjunction& schemas, const ValueConstraints& constraints);
  Expression add_extra_member(const Conjunction& schemas, std::span<const std::string_view> names,
                              bool is_needed);
  Expression add_members(std::span<const Member> members, const Expression& repeated,
                         const CountRange& count);
  Expression enclose(std::string_view open, const Expression& members, std::string_view close);

  RuleSet& rules_;
  const SchemaDocument& document_;
  std::map<Query, Entry> entries_;
  Expression raw_text_rule_;
  int depth_ = 0;
  size_t step_count_ = 0;
};

}  // namespace temper::grammar
