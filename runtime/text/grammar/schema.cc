#include "runtime/text/grammar/schema.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/grammar/string_grammar.h"
#include "runtime/text/unicode.h"

namespace temper::grammar {
namespace {

constexpr size_t kMaxSchemaCount = 20'000;
constexpr size_t kMaxListSize = 4096;  // Of values and of property names.
constexpr int64_t kMaxCount = 1'000'000;

// Any other keyword that this file does not read is an annotation, or is not defined by a draft.
constexpr auto kUnenforceableKeywords = std::to_array<std::string_view>(
    {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas",
     "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"});

template <class Items, class Item>
bool contains(const Items& items, const Item& item) {
  return std::ranges::find(items, item) != items.end();
}

bool is_number(Json value) {
  return value.get_kind() == Json::Kind::integer || value.get_kind() == Json::Kind::real;
}

long double get_exact_number(Json value) {
  return value.get_kind() == Json::Kind::integer ? static_cast<long double>(value.get_integer())
                                                 : value.get_number();
}

std::vector<Json> get_elements(Json list) {
  if (list.get_kind() != Json::Kind::list) list.throw_invalid("is not a list");
  if (list.size() > kMaxListSize) {
    list.throw_invalid(fmt::format("has more than {} elements", kMaxListSize));
  }
  std::vector<Json> elements;
  for (const Json element : list) elements.push_back(element);
  return elements;
}

// Returns nullopt if `type` has an unknown name.
std::optional<TypeSet> parse_types(Json type) {
  constexpr auto kNames =
      std::to_array<std::pair<std::string_view, TypeSet>>({{"null", kNull},
                                                           {"boolean", kBoolean},
                                                           {"integer", kInteger},
                                                           {"number", kInteger | kFraction},
                                                           {"string", kString},
                                                           {"array", kArray},
                                                           {"object", kObject}});
  TypeSet types = 0;
  for (const Json element :
       type.get_kind() == Json::Kind::list ? get_elements(type) : std::vector{type}) {
    // Ollama's Python client writes a union as "integer, string".
    const std::string_view names = element.get_string();
    for (size_t start = 0; start <= names.size();) {
      const size_t end = std::min(names.find(", ", start), names.size());
      const auto* entry = std::ranges::find(kNames, names.substr(start, end - start),
                                            &std::pair<std::string_view, TypeSet>::first);
      if (entry == kNames.end()) return std::nullopt;
      types |= entry->second;
      start = end + 2;
    }
  }
  return types;
}

CountRange parse_counts(Json json, std::string_view min_key, std::string_view max_key) {
  const auto parse_count = [](Json count) -> std::optional<int64_t> {
    if (count.is_null()) return std::nullopt;
    if (get_type(count) != kInteger || count.get_number() < 0) count.throw_invalid("is no count");
    return static_cast<int64_t>(std::min<double>(count.get_number(), kMaxCount));
  };
  const CountRange range{parse_count(json[min_key]).value_or(0), parse_count(json[max_key])};
  if (range.min == kMaxCount) json[min_key].throw_invalid("is too large");
  return range;
}

NumberRange parse_range(Json json) {
  const auto parse_bound = [&](Json value, bool is_exclusive) -> std::optional<NumberBound> {
    if (value.is_null() || (is_exclusive && value.get_kind() == Json::Kind::boolean)) return {};
    return NumberBound{get_exact_number(value), is_exclusive};
  };
  // In draft 4, the exclusive keywords are booleans that modify the others.
  const auto is_true = [](Json value) {
    return value.get_kind() == Json::Kind::boolean && value.get_boolean();
  };
  NumberRange range{parse_bound(json["minimum"], is_true(json["exclusiveMinimum"])),
                    parse_bound(json["maximum"], is_true(json["exclusiveMaximum"]))};
  range.intersect(
      {parse_bound(json["exclusiveMinimum"], true), parse_bound(json["exclusiveMaximum"], true)});
  if (const Json divisor = json["multipleOf"]; !divisor.is_null()) {
    if (divisor.get_number() <= 0) divisor.throw_invalid("is not positive");
    range.divisors = {divisor.get_number()};
  }
  return range;
}

// Decodes one segment of a JSON pointer in a URI fragment.
std::string decode_pointer_segment(std::string_view segment) {
  std::string text;
  for (size_t index = 0; index < segment.size(); ++index) {
    auto byte = static_cast<uint8_t>(segment[index]);
    if (byte == '%' && index + 2 < segment.size()) {
      std::from_chars(&segment[index + 1], &segment[index + 2] + 1, byte, 16);
      index += 2;
    }
    text += static_cast<char>(byte);
  }
  return unicode::replace_all(unicode::replace_all(text, "~1", "/"), "~0", "~");
}

std::optional<Json> find_child(Json parent, std::string_view key) {
  if (parent.get_kind() < Json::Kind::list) return std::nullopt;
  size_t index = 0;
  for (const Json child : parent) {
    if (parent.get_kind() == Json::Kind::list ? key == std::to_string(index++)
                                              : key == child.get_key()) {
      return child;
    }
  }
  return std::nullopt;
}

}  // namespace

void CountRange::intersect(const CountRange& other) {
  min = std::max(min, other.min);
  if (other.max) max = std::min(*other.max, max.value_or(*other.max));
}

bool NumberRange::contains(long double value) const {
  if (min && (min->is_exclusive ? value <= min->value : value < min->value)) return false;
  if (max && (max->is_exclusive ? value >= max->value : value > max->value)) return false;
  return std::ranges::all_of(divisors,
                             [&](long double divisor) { return std::fmod(value, divisor) == 0; });
}

void NumberRange::intersect(const NumberRange& other) {
  const auto tighten = [](auto& bound, const std::optional<NumberBound>& candidate, int sign) {
    if (candidate && (!bound || std::pair(sign * candidate->value, candidate->is_exclusive) >
                                    std::pair(sign * bound->value, bound->is_exclusive))) {
      bound = candidate;
    }
  };
  tighten(min, other.min, 1);
  tighten(max, other.max, -1);
  divisors.insert(divisors.end(), other.divisors.begin(), other.divisors.end());
}

void ValueConstraints::intersect(const ValueConstraints& other) {
  types &= other.types;
  if (!values) {
    values = other.values;
  } else if (other.values) {
    std::erase_if(*values, [&](Json value) {
      return std::ranges::none_of(*other.values, [&](Json own) { return are_equal(value, own); });
    });
  }
  range.intersect(other.range);
  length.intersect(other.length);
  for (const auto& pattern : other.patterns) {
    if (!contains(patterns, pattern)) patterns.push_back(pattern);
  }
  item_count.intersect(other.item_count);
  has_unique_items |= other.has_unique_items;
  property_count.intersect(other.property_count);
  required.insert(required.end(), other.required.begin(), other.required.end());
}

TypeSet get_type(Json value) {
  switch (value.get_kind()) {
    case Json::Kind::null: return kNull;
    case Json::Kind::boolean: return kBoolean;
    case Json::Kind::integer: return kInteger;
    case Json::Kind::real: return std::fmod(value.get_number(), 1) == 0 ? kInteger : kFraction;
    case Json::Kind::string: return kString;
    case Json::Kind::list: return kArray;
    case Json::Kind::object: break;
  }
  return kObject;
}

bool are_equal(Json left, Json right) {
  if (get_type(left) != get_type(right)) return false;
  if (is_number(left)) return get_exact_number(left) == get_exact_number(right);
  if (left.get_kind() == Json::Kind::boolean) return left.get_boolean() == right.get_boolean();
  if (left.get_kind() == Json::Kind::string) return left.get_string() == right.get_string();
  if (left.size() != right.size()) return false;
  Json::Iterator next = right.begin();
  for (const Json member : left) {
    const std::optional<Json> other =
        left.get_kind() == Json::Kind::list ? *next : find_child(right, member.get_key());
    if (!other || !are_equal(member, *other)) return false;
    ++next;
  }
  return true;
}

Conjunction flatten(Conjunction schemas) {
  Conjunction flat;
  std::ranges::reverse(schemas);
  while (!schemas.empty()) {
    const Schema* schema = schemas.back();
    schemas.pop_back();
    if (schema == nullptr || contains(flat, schema)) continue;
    flat.push_back(schema);
    schemas.insert(schemas.end(), schema->all_of.rbegin(), schema->all_of.rend());
  }
  return flat;
}

ValueConstraints merge_constraints(const Conjunction& schemas) {
  ValueConstraints merged;
  for (const Schema* schema : schemas) merged.intersect(*schema);
  return merged;
}

Conjunction get_item_schemas(const Conjunction& schemas, size_t index) {
  Conjunction result;
  for (const Schema* schema : schemas) {
    result.push_back(index < schema->prefix_items.size() ? schema->prefix_items[index]
                                                         : schema->items);
  }
  return flatten(result);
}

Conjunction get_property_schemas(const Conjunction& schemas, std::optional<std::string_view> name) {
  Conjunction result;
  for (const Schema* schema : schemas) {
    const auto declared = std::ranges::find_if(
        schema->properties, [&](const auto& property) { return property.first == name; });
    if (declared != schema->properties.end()) {
      result.push_back(declared->second);
    } else if (!name && schema->pattern_properties) {
      result.push_back(schema->pattern_properties->second);
    } else {
      result.push_back(schema->additional_properties);
    }
  }
  return flatten(result);
}

std::vector<std::string_view> list_property_names(const Conjunction& schemas) {
  std::vector<std::string_view> names;
  const auto add_name = [&](std::string_view name) {
    if (!contains(names, name)) names.push_back(name);
  };
  for (const Schema* schema : schemas) {
    for (const auto& property : schema->properties) add_name(property.first);
  }
  for (const Schema* schema : schemas) std::ranges::for_each(schema->required, add_name);
  return names;
}

SchemaDocument::SchemaDocument(std::string_view text, std::string source, bool is_strict) try
    : document_(text, std::move(source)), is_strict_(is_strict) {
  references_["#"] = parse_schema(document_.get_root());
  // A queue, because a chain of references has no bounded depth.
  for (; !unparsed_.empty(); unparsed_.pop_front()) {
    parse_keywords(unparsed_.front().first, *unparsed_.front().second);
  }
} catch (const Error& error) {
  // The JSON reader reports every error as `invalid_model`.
  if (error.code() == ErrorCode::invalid_model)
    throw Error(ErrorCode::invalid_argument, error.what());
}

void SchemaDocument::report_unenforceable(std::string_view keyword,
                                          std::string_view condition) const {
  if (!is_strict_) return;
  fail(ErrorCode::unsupported, "{}: the schema keyword '{}' cannot be enforced{}{}", get_source(),
       make_printable(keyword), condition.empty() ? "" : " ", condition);
}

const Schema* SchemaDocument::parse_schema(Json json) {
  if (schemas_.size() == kMaxSchemaCount) {
    fail(ErrorCode::limit_exceeded, "{}: more than {} subschemas", get_source(), kMaxSchemaCount);
  }
  Schema& schema = schemas_.emplace_back();
  if (json.get_kind() == Json::Kind::boolean) {
    schema.types = json.get_boolean() ? kAnyType : 0;
  } else if (json.get_kind() == Json::Kind::object) {
    unparsed_.emplace_back(json, &schema);
  } else {
    json.throw_invalid("is not a schema");
  }
  return &schema;
}

Conjunction SchemaDocument::parse_list(Json list) {
  Conjunction schemas;
  for (const Json element : get_elements(list)) schemas.push_back(parse_schema(element));
  return schemas;
}

const Schema* SchemaDocument::resolve_reference(Json reference) {
  const std::string_view uri = reference.get_string();
  if (const auto known = references_.find(uri); known != references_.end()) return known->second;
  std::optional<Json> target;
  if (uri.starts_with("#/")) target = document_.get_root();
  for (size_t start = 2; target && start <= uri.size();) {
    const size_t end = std::min(uri.find('/', start), uri.size());
    target = find_child(*target, decode_pointer_segment(uri.substr(start, end - start)));
    start = end + 1;
  }
  if (target) return references_[std::string(uri)] = parse_schema(*target);
  report_unenforceable(
      "$ref", fmt::format("for '{}', which is no path in the schema", make_printable(uri)));
  return nullptr;
}

// Reads `keyword`, a member of `json`, if it contains subschemas. Returns whether it does.
bool SchemaDocument::parse_applicator(Json json, Json keyword, Schema& schema) {
  const std::string_view name = keyword.get_key();
  const bool is_list = keyword.get_kind() == Json::Kind::list;
  if (name == "$ref") {
    schema.all_of.push_back(resolve_reference(keyword));
  } else if (name == "allOf") {
    std::ranges::copy(parse_list(keyword), std::back_inserter(schema.all_of));
  } else if (name == "anyOf" || name == "oneOf") {
    schema.choices.push_back({parse_list(keyword), name == "oneOf"});
  } else if (name == "prefixItems" || (name == "items" && is_list)) {
    schema.prefix_items = parse_list(keyword);
  } else if (name == "items" ||
             (name == "additionalItems" && json["items"].get_kind() == Json::Kind::list)) {
    schema.items = parse_schema(keyword);
  } else if (name == "properties") {
    if (is_list || keyword.size() > kMaxListSize) {
      keyword.throw_invalid(fmt::format("is not an object of at most {} members", kMaxListSize));
    }
    for (const Json member : keyword) {
      schema.properties.emplace_back(member.get_key(), parse_schema(member));
    }
  } else if (name == "additionalProperties") {
    schema.additional_properties = parse_schema(keyword);
  } else if (name == "propertyNames") {
    schema.property_names = parse_schema(keyword);
  } else if (name == "patternProperties" && !is_list && keyword.size() == 1) {
    Schema& names = schemas_.emplace_back();
    names.patterns = {{name, (*keyword.begin()).get_key()}};
    schema.pattern_properties.emplace(&names, parse_schema(*keyword.begin()));
  } else {
    return false;
  }
  return true;
}

void SchemaDocument::parse_keywords(Json json, Schema& schema) {
  schema.range = parse_range(json);
  schema.length = parse_counts(json, "minLength", "maxLength");
  schema.item_count = parse_counts(json, "minItems", "maxItems");
  schema.property_count = parse_counts(json, "minProperties", "maxProperties");
  schema.has_unique_items = json["uniqueItems"].get_boolean_or(false);
  for (const Json keyword : json) {
    const std::string_view name = keyword.get_key();
    if (name == "const") schema.intersect({.values = std::vector{keyword}});
    // Typed clients send null for a keyword that is not set.
    if (keyword.is_null() || parse_applicator(json, keyword, schema)) continue;
    if (name == "type") {
      const std::optional<TypeSet> types = parse_types(keyword);
      if (!types) report_unenforceable(name, "for a name that is no JSON type");
      schema.types = types.value_or(kAnyType);
    } else if (name == "enum") {
      schema.intersect({.values = get_elements(keyword)});
    } else if (name == "required" && keyword.get_kind() != Json::Kind::boolean) {
      for (const Json key : get_elements(keyword)) schema.required.push_back(key.get_string());
    } else if (name == "pattern") {
      schema.patterns.emplace_back(name, keyword.get_string());
    } else if (name == "format") {
      const std::optional<std::string_view> pattern = find_format_pattern(keyword.get_string());
      if (pattern == "") report_unenforceable(name, fmt::format("for '{}'", keyword.get_string()));
      if (!pattern.value_or("").empty()) schema.patterns.emplace_back(name, *pattern);
    } else if (name == "patternProperties" && keyword.size() > 0) {
      report_unenforceable(name, "for several patterns");
    } else if (contains(kUnenforceableKeywords, name)) {
      report_unenforceable(name);
    } else if (name == "$id" && &schema != get_root()) {
      report_unenforceable(name, "in a subschema");
    }
  }
}

}  // namespace temper::grammar
