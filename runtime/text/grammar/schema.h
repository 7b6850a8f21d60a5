// A JSON Schema (drafts 4 to 2020-12), parsed into the constraints that a grammar can enforce.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/formats/json.h"

namespace temper::grammar {

// A set of JSON types. The type "number" is kInteger | kFraction.
using TypeSet = unsigned;
inline constexpr TypeSet kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16,
                         kArray = 32, kObject = 64, kAnyType = 127;

struct CountRange {
  bool contains(int64_t count) const { return count >= min && count <= max.value_or(count); }
  bool is_empty() const { return !contains(min); }
  bool is_unbounded() const { return min == 0 && !max; }
  void intersect(const CountRange& other);

  int64_t min = 0;
  std::optional<int64_t> max;
};

struct NumberBound {
  long double value;  // Represents every int64_t and every double.
  bool is_exclusive;
};

struct NumberRange {
  bool contains(long double value) const;
  void intersect(const NumberRange& other);

  std::optional<NumberBound> min;
  std::optional<NumberBound> max;
  std::vector<double> divisors;  // multipleOf
};

struct Schema;
// Schemas that a value must all satisfy. An empty list allows any value.
using Conjunction = std::vector<const Schema*>;

struct Choice {
  std::vector<const Schema*> branches;
  bool is_exclusive;  // oneOf
};

// The keywords of one schema object that apply to the value itself, and not to its members.
struct ValueConstraints {
  void intersect(const ValueConstraints& other);

  TypeSet types = kAnyType;
  std::optional<std::vector<Json>> values;  // enum and const
  NumberRange range;
  CountRange length;
  // Regular expressions, each with its keyword: pattern or format.
  std::vector<std::pair<std::string_view, std::string_view>> patterns;
  CountRange item_count;
  bool has_unique_items = false;
  CountRange property_count;
  std::vector<std::string_view> required;
};

struct Schema : ValueConstraints {
  Conjunction all_of;  // Includes the target of $ref.
  std::deque<Choice> choices;
  Conjunction prefix_items;
  const Schema* items = nullptr;
  std::vector<std::pair<std::string_view, const Schema*>> properties;
  const Schema* additional_properties = nullptr;
  const Schema* property_names = nullptr;
  // The only member of patternProperties: a schema for the names, and one for their values.
  std::optional<std::pair<const Schema*, const Schema*>> pattern_properties;
};

// Returns the one member of TypeSet that `value` has.
TypeSet get_type(Json value);
// Compares as JSON Schema does: 1 equals 1.0, and the order of members is irrelevant.
bool are_equal(Json left, Json right);

// Returns `schemas` with all that they include through allOf and $ref, each once.
Conjunction flatten(Conjunction schemas);
// These take a flattened conjunction.
ValueConstraints merge_constraints(const Conjunction& schemas);
Conjunction get_item_schemas(const Conjunction& schemas, size_t index);
// `name` is unset for a property that none of `schemas` declares.
Conjunction get_property_schemas(const Conjunction& schemas, std::optional<std::string_view> name);
// Returns the declared names in their order, and then those that are only required.
std::vector<std::string_view> list_property_names(const Conjunction& schemas);

class SchemaDocument {
 public:
  // A malformed schema throws `invalid_argument`. `source` names it in messages.
  SchemaDocument(std::string_view text, std::string source, bool is_strict);

  const Schema* get_root() const { return &schemas_.front(); }
  const std::string& get_source() const { return document_.get_source(); }
  // Throws `unsupported`, naming `keyword`, if the document is strict. Otherwise the caller goes on
  // without that keyword.
  void report_unenforceable(std::string_view keyword, std::string_view condition = "") const;

 private:
  const Schema* parse_schema(Json json);
  const Schema* resolve_reference(Json reference);
  void parse_keywords(Json json, Schema& schema);
  bool parse_applicator(Json json, Json keyword, Schema& schema);
  Conjunction parse_list(Json list);

  JsonDocument document_;
  bool is_strict_;
  std::deque<Schema> schemas_;
  std::deque<std::pair<Json, Schema*>> unparsed_;
  std::map<std::string, const Schema*, std::less<>> references_;
};

}  // namespace temper::grammar
