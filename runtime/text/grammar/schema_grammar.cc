#include "runtime/text/grammar/schema_grammar.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/text/chat_json.h"
#include "runtime/text/grammar/number_grammar.h"
#include "runtime/text/unicode.h"

namespace temper::grammar {
namespace {

constexpr int kMaxDepth = 128;
constexpr size_t kMaxStepCount = 500'000;
constexpr int kMaxSearchDepth = 3;  // Of the searches for types and for discriminating properties.

bool is_required(const ValueConstraints& constraints, std::string_view name) {
  return std::ranges::count(constraints.required, name) > 0;
}

TypeSet get_types(const Conjunction& schemas, int depth, size_t& visit_count) {
  constexpr size_t kMaxVisitCount = 256;
  TypeSet types = kAnyType;
  for (const Schema* schema : flatten(schemas)) {
    types &= schema->types;
    if (schema->values) {
      TypeSet listed = 0;
      for (const Json value : *schema->values) listed |= get_type(value);
      types &= listed;
    }
    for (const Choice& choice : schema->choices) {
      TypeSet reachable = 0;
      for (const Schema* branch : choice.branches) {
        const bool is_too_deep = depth == kMaxSearchDepth || ++visit_count > kMaxVisitCount;
        reachable |= is_too_deep ? kAnyType : get_types({branch}, depth + 1, visit_count);
      }
      types &= reachable;
    }
  }
  return types;
}

// Returns true only if no value that is generated for `own` satisfies `other`. Both are flattened.
bool is_disjoint(const Conjunction& own, const Conjunction& other, int depth = 0) {
  const ValueConstraints own_constraints = merge_constraints(own);
  ValueConstraints both = merge_constraints(other);
  both.intersect(own_constraints);
  if (both.values && both.values->empty()) return true;
  TypeSet common = get_possible_types(own) & get_possible_types(other);
  if (both.length.is_empty()) common &= ~kString;
  if (const NumberRange& range = both.range; range.min && range.max &&
                                             range.min->value >= range.max->value &&
                                             !range.contains(range.min->value)) {
    common &= ~(kInteger | kFraction);
  }
  if (common != kObject || depth == kMaxSearchDepth) return common == 0;
  return std::ranges::any_of(both.required, [&](std::string_view name) {
    return is_disjoint(get_property_schemas(own, name), get_property_schemas(other, name),
                       depth + 1);
  });
}

// Returns whether `value` satisfies the keywords of `constraints` for its type, other than
// patterns.
bool is_in_range(Json value, const ValueConstraints& constraints) {
  switch (value.get_kind()) {
    case Json::Kind::integer: return constraints.range.contains(value.get_integer());
    case Json::Kind::real: return constraints.range.contains(value.get_number());
    case Json::Kind::string:
      return constraints.length.contains(unicode::count_characters(value.get_string()));
    case Json::Kind::list:
      return constraints.item_count.contains(static_cast<int64_t>(value.size()));
    case Json::Kind::object:
      return constraints.property_count.contains(static_cast<int64_t>(value.size()));
    case Json::Kind::null:
    case Json::Kind::boolean: break;
  }
  return true;
}

// Returns whether `schema` has a keyword for `value` that is_in_range() does not check.
bool has_unchecked_keyword(const Schema& schema, Json value) {
  if (value.get_kind() == Json::Kind::string) return !schema.patterns.empty();
  if (value.get_kind() == Json::Kind::list) {
    return schema.items != nullptr || !schema.prefix_items.empty() || schema.has_unique_items;
  }
  return value.get_kind() == Json::Kind::object &&
         (!schema.properties.empty() || !schema.required.empty() || schema.pattern_properties ||
          schema.additional_properties != nullptr || schema.property_names != nullptr);
}

}  // namespace

TypeSet get_possible_types(const Conjunction& schemas) {
  size_t visit_count = 0;
  return get_types(schemas, 0, visit_count);
}

Expression SchemaGrammar::add_value(const Conjunction& schemas, TypeSet types,
                                    StringEncoding encoding) {
  return add_query({flatten(schemas), types, encoding});
}

std::string SchemaGrammar::add_root(TypeSet types) {
  const Expression value = add_value({document_.get_root()}, types);
  if (!value)
    fail(ErrorCode::invalid_argument, "{}: no value satisfies the schema", document_.get_source());
  return *value;
}

Expression SchemaGrammar::add_query(const Query& query) {
  const auto [position, is_new] = entries_.try_emplace(query);
  Entry& entry = position->second;
  step_count_ += 1 + query.schemas.size() * query.schemas.size();
  if (!is_new) {
    entry.is_recursive |= !entry.is_finished;
    return entry.name;
  }
  if (++depth_ > kMaxDepth || step_count_ > kMaxStepCount) {
    fail(ErrorCode::limit_exceeded,
         "{}: the schema is nested too deeply, or has too many combinations",
         document_.get_source());
  }
  const std::string name = rules_.reserve_name();
  entry.name = name;
  const Choice* undecided = nullptr;
  for (const Schema* schema : query.schemas) {
    for (const Choice& choice : schema->choices) {
      if (undecided == nullptr && !query.decided.contains(&choice)) undecided = &choice;
    }
  }
  const Expression body = undecided != nullptr ? add_branches(query, *undecided) : add_types(query);
  if (body) {
    rules_.define_rule(name, *body);
  } else if (entry.is_recursive) {
    fail(ErrorCode::invalid_argument, "{}: no value satisfies a recursive subschema",
         document_.get_source());
  } else {
    entry.name.reset();
  }
  entry.is_finished = true;
  --depth_;
  return entry.name;
}

Expression SchemaGrammar::add_branches(const Query& query, const Choice& choice) {
  std::vector<Expression> alternatives;
  for (const Schema* branch : choice.branches) {
    Query narrowed = query;
    narrowed.schemas.push_back(branch);
    narrowed.schemas = flatten(narrowed.schemas);
    narrowed.decided.insert(&choice);
    const auto overlaps = [&](const Schema* other) {
      step_count_ += 1;
      return other != branch && !is_disjoint(narrowed.schemas, flatten({other}));
    };
    if (choice.is_exclusive && std::ranges::any_of(choice.branches, overlaps)) {
      document_.report_unenforceable(
          "oneOf", "unless its branches differ in type, value or a required property; use anyOf");
    }
    alternatives.push_back(add_query(narrowed));
  }
  return make_choice(alternatives);
}

Expression SchemaGrammar::add_types(const Query& query) {
  ValueConstraints constraints = merge_constraints(query.schemas);
  const TypeSet types = constraints.types &= query.types;
  if (constraints.values) return add_listed_values(query, constraints);
  std::vector<Expression> alternatives;
  if ((types & kNull) != 0) alternatives.emplace_back(R"("null")");
  if ((types & kBoolean) != 0) alternatives.emplace_back(R"("true" | "false")");
  if ((types & kInteger) != 0) {
    alternatives.push_back(
        add_number(rules_, constraints.range, (types & kFraction) != 0, document_));
  }
  if ((types & kString) != 0) {
    const bool is_raw_text = query.encoding == StringEncoding::raw && raw_text_rule_ &&
                             constraints.patterns.empty() && constraints.length.is_unbounded();
    alternatives.push_back(
        is_raw_text ? raw_text_rule_ : add_string(rules_, constraints, query.encoding, document_));
  }
  if ((types & kArray) != 0) alternatives.push_back(add_array(query.schemas, constraints));
  if ((types & kObject) != 0) alternatives.push_back(add_object(query.schemas, constraints));
  return make_choice(alternatives);
}

Expression SchemaGrammar::add_listed_values(const Query& query,
                                            const ValueConstraints& constraints) {
  std::vector<Expression> literals;
  for (const Json value : constraints.values.value_or(std::vector<Json>())) {
    if ((get_type(value) & constraints.types) == 0 || !is_in_range(value, constraints)) continue;
    if (std::ranges::any_of(query.schemas, [&](const Schema* schema) {
          return has_unchecked_keyword(*schema, value);
        })) {
      document_.report_unenforceable(
          "enum", "(nor 'const') together with a pattern, a format or keywords for members");
    }
    const bool is_raw = query.encoding == StringEncoding::raw && get_type(value) == kString;
    literals.emplace_back(
        make_literal(is_raw ? std::string(value.get_string()) : serialize_json(value)));
  }
  return make_choice(literals);
}

Expression SchemaGrammar::enclose(std::string_view open, const Expression& members,
                                  std::string_view close) {
  if (!members) return std::nullopt;
  return fmt::format("{} {} {}", make_literal(open), *members, make_literal(close));
}

// Returns an expression for a comma-separated subsequence of `members`, followed by any number of
// `repeated`, with `count` elements in all. It includes the surrounding whitespace.
Expression SchemaGrammar::add_members(std::span<const Member> members, const Expression& repeated,
                                      const CountRange& count) {
  const std::string space = rules_.add_whitespace();
  const auto add_separator = [&](int64_t preceding_count, const std::string& element) {
    return fmt::format("{}{} {}", preceding_count > 0 ? R"("," )" : "", space, element);
  };
  // `tails[n]` matches what follows n elements. Counts above `top` need not be distinguished.
  const bool needs_exact_count = count.max && (repeated || *count.max < std::ssize(members));
  const int64_t top = std::min(std::ssize(members),
                               needs_exact_count ? *count.max : std::max<int64_t>(count.min, 1));
  step_count_ += static_cast<size_t>(top) * members.size();
  if (step_count_ > kMaxStepCount) {
    fail(ErrorCode::limit_exceeded, "{}: too many properties for minProperties or maxProperties",
         document_.get_source());
  }
  std::vector<Expression> tails;
  for (int64_t used = 0; used <= top; ++used) {
    std::vector<Expression> alternatives;
    if (count.contains(used)) alternatives.emplace_back(space);
    if (repeated && count.max != used) {
      const CountRange more{std::max<int64_t>(count.min - used - 1, 0),
                            count.max ? std::optional(*count.max - used - 1) : std::nullopt};
      alternatives.emplace_back(
          fmt::format("{} {} {}", add_separator(used, *repeated),
                      make_repetition(add_separator(1, *repeated), more.min, more.max), space));
    }
    tails.push_back(rules_.add_choice(alternatives));
  }
  for (size_t index = members.size(); index-- > 0;) {
    const auto& [expression, is_mandatory] = members[index];
    for (int64_t used = 0; used <= std::min(top, static_cast<int64_t>(index)); ++used) {
      const Expression& rest = tails[std::min(used + 1, top)];
      Expression present;
      if (expression && rest && count.max != used)
        present = add_separator(used, *expression) + " " + *rest;
      tails[used] =
          rules_.add_choice(std::array{present, is_mandatory ? Expression() : tails[used]});
    }
  }
  return tails.front();
}

// Returns distinct values of the enum `items`, in the order of its definition.
Expression SchemaGrammar::add_distinct_items(const Conjunction& items, const CountRange& count) {
  ValueConstraints constraints = merge_constraints(items);
  const std::vector<Json> values = constraints.values.value_or(std::vector<Json>());
  std::vector<Member> members;
  for (auto value = values.begin(); value != values.end(); ++value) {
    if (std::any_of(values.begin(), value, [&](Json other) { return are_equal(*value, other); }))
      continue;
    constraints.values = {*value};
    members.push_back(
        {add_listed_values({items, kAnyType, StringEncoding::json}, constraints), false});
  }
  return add_members(members, std::nullopt, count);
}

Expression SchemaGrammar::add_array(const Conjunction& schemas,
                                    const ValueConstraints& constraints) {
  const CountRange& count = constraints.item_count;
  if (count.is_empty()) return std::nullopt;
  int64_t prefix_size = 0;
  for (const Schema* schema : schemas)
    prefix_size = std::max(prefix_size, std::ssize(schema->prefix_items));
  const Conjunction items = get_item_schemas(schemas, prefix_size);
  if (constraints.has_unique_items && count.max.value_or(2) > 1) {
    if (prefix_size == 0 && merge_constraints(items).values &&
        std::ranges::all_of(items, [](const Schema* item) { return item->choices.empty(); })) {
      return enclose("[", add_distinct_items(items, count), "]");
    }
    document_.report_unenforceable("uniqueItems", "unless the items are an enum");
  }
  if (prefix_size == 0) return enclose("[", add_members({}, add_value(items), count), "]");

  // `tail` matches what follows `index` elements.
  const std::string space = rules_.add_whitespace();
  int64_t index = std::min(prefix_size, count.max.value_or(prefix_size));
  Expression tail = count.contains(index) ? Expression(space) : std::nullopt;
  if (const Expression item = add_value(items)) {
    tail = make_repetition(fmt::format(R"("," {} {})", space, *item),
                           std::max<int64_t>(count.min - index, 0),
                           count.max ? std::optional(*count.max - index) : std::nullopt) +
           " " + space;
  }
  while (index-- > 0) {
    Expression present = add_value(get_item_schemas(schemas, index));
    present = present && tail
                  ? fmt::format("{}{} {} {}", index > 0 ? R"("," )" : "", space, *present, *tail)
                  : Expression();
    tail = rules_.add_choice(
        std::array{present, count.contains(index) ? Expression(space) : std::nullopt});
  }
  return enclose("[", tail, "]");
}

// Returns an expression for a member whose name is none of the declared `names`. If there are such
// names, it is generated only if a schema explicitly allows it, or `is_needed`.
Expression SchemaGrammar::add_extra_member(const Conjunction& schemas,
                                           std::span<const std::string_view> names,
                                           bool is_needed) {
  Conjunction name_schemas;
  bool is_allowed = is_needed || names.empty();
  for (const Schema* schema : schemas) {
    name_schemas.push_back(schema->property_names);
    if (schema->pattern_properties) name_schemas.push_back(schema->pattern_properties->first);
    is_allowed |= schema->additional_properties != nullptr;
  }
  name_schemas = flatten(name_schemas);
  const auto restricts_names = [](const Schema* schema) {
    return (schema->types & kString) == 0 || schema->values || !schema->patterns.empty() ||
           !schema->length.is_unbounded() || !schema->choices.empty();
  };
  if (!names.empty() && std::ranges::any_of(name_schemas, restricts_names)) {
    const bool has_pattern = std::ranges::any_of(
        schemas, [](const Schema* schema) { return schema->pattern_properties.has_value(); });
    document_.report_unenforceable(has_pattern ? "patternProperties" : "propertyNames",
                                   "together with 'properties' or 'required'");
  }
  const Expression value = is_allowed ? add_value(get_property_schemas(schemas, {})) : std::nullopt;
  if (!value) return std::nullopt;
  const Expression key =
      names.empty() ? add_value(name_schemas, kString) : add_string_except(rules_, names);
  if (!key) return std::nullopt;
  return rules_.add_rule(fmt::format(R"({} ":" " "? {})", *key, *value));
}

Expression SchemaGrammar::add_object(const Conjunction& schemas,
                                     const ValueConstraints& constraints) {
  const CountRange& count = constraints.property_count;
  if (count.is_empty()) return std::nullopt;
  const std::vector<std::string_view> names = list_property_names(schemas);
  std::vector<Member> members;
  for (const std::string_view name : names) {
    Expression member = add_value(get_property_schemas(schemas, name));
    if (member)
      member = fmt::format(R"({} " "? {})", make_literal(JsonText(name).get_text() + ":"), *member);
    members.push_back({member, is_required(constraints, name)});
  }
  Expression extra = add_extra_member(schemas, names, count.min > std::ssize(names));
  // Extra members may repeat a name, so only one of them is certain to count.
  if (extra && count.min > std::ranges::count(members, true, &Member::is_required) + 1) {
    if (count.min > std::ssize(names)) {
      document_.report_unenforceable("minProperties", "above the number of declared properties");
    } else {
      extra.reset();
    }
  }
  return enclose("{", add_members(members, extra, count), "}");
}

}  // namespace temper::grammar
