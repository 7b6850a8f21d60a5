// The Python and Jinja operations on values. Each charges its work to the sandbox, and throws
// `invalid_argument` for a value of the wrong kind.
#pragma once

#include <optional>

#include "runtime/text/jinja/value.h"

namespace temper::jinja {

struct Arguments {
  std::vector<Value> positional;
  std::vector<Value> named;  // Name, value, name, value...

  // Returns the argument at `position` or with `name`; undefined if there is neither.
  Value get(size_t position, std::string_view name = "") const;
};

// operators.cc
bool is_equal(Sandbox& sandbox, const Value& left, const Value& right);
bool is_less(Sandbox& sandbox, const Value& left, const Value& right);
// Applies `operator_text`: ==, !=, <, <=, >, >=, `in` or `not in`.
bool apply_comparison(Sandbox& sandbox, std::string_view operator_text, const Value& left,
                      const Value& right);
// Applies `operator_text`: +, -, *, /, //, %, ** or ~.
Value apply_arithmetic(Sandbox& sandbox, std::string_view operator_text, const Value& left,
                       const Value& right);
// Returns the elements of a list, the keys of a dict or the characters of a string.
std::span<const Value> get_elements(Sandbox& sandbox, const Value& value);
// Implements both `object[key]` and `object.key`. Returns undefined if `key` is missing.
Value look_up_item(Sandbox& sandbox, const Value& object, const Value& key);
void set_entry(Sandbox& sandbox, std::vector<Value>& entries, const Value& key, const Value& value);
Value slice_value(Sandbox& sandbox, const Value& object, const Value& start, const Value& stop,
                  const Value& step);

// printing.cc
std::string_view to_text(Sandbox& sandbox, const Value& value);
// Serializes `value` as json.dumps does, with the `arguments` of transformers' `tojson`.
Value to_json(Sandbox& sandbox, const Value& value, const Arguments& arguments);
Value escape_html(Sandbox& sandbox, const Value& value);

// strings.cc
// Returns the byte offset of `part` in `text`, or npos, in linear time.
size_t find_text(Sandbox& sandbox, std::string_view text, std::string_view part);
// Returns nullopt if strings have no method called `name`.
std::optional<Value> call_string_method(Sandbox& sandbox, std::string_view name,
                                        std::string_view text, const Arguments& arguments);

// builtins.cc
Value call_filter(Sandbox& sandbox, std::string_view name, const Value& operand,
                  const Arguments& arguments);
bool call_test(Sandbox& sandbox, std::string_view name, const Value& operand,
               const Arguments& arguments);
std::optional<Value> call_method(Sandbox& sandbox, std::string_view name, const Value& object,
                                 const Arguments& arguments);
bool is_function(std::string_view name);
Value call_function(Sandbox& sandbox, std::string_view name, const Arguments& arguments);

}  // namespace temper::jinja
