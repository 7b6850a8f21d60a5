// The values of a Go template.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "runtime/text/jinja/value.h"

namespace temper::go {

// The limits on time and text are those of a Jinja template.
using jinja::Sandbox;

// Copies and slices share their contents, and cost the same whatever their size.
struct Value;
struct Member;

struct Text {
  std::string_view view;
  std::shared_ptr<const std::string> owner;  // Null if the text outlives the rendering.
};

struct List {
  const Value* first = nullptr;  // The items outlive the rendering.
  size_t size = 0;
  bool is_type = false;  // The types of a schema: a single one is written without the list.
};

struct Record {
  const std::vector<Member>* members;  // They outlive the rendering.
  bool is_map;                         // A missing key is nil in a map, and an error in a struct.
  const Value* json = nullptr;         // If set, it replaces the record in JSON and in print.
};

struct Value : std::variant<std::monostate, bool, int64_t, double, Text, List, Record> {
  using variant::variant;

  static Value from_string(std::string text);

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(this);
  }
  bool is_nil() const { return index() == 0; }
  bool is_true() const;
  std::string_view get_type_name() const;
  Value get_field(std::string_view name) const;
};

struct Member {
  std::string_view name;
  Value value;
};

// Appends `value` to `text`, formatted as by Go's %v.
void print_value(const Value& value, std::string& text, Sandbox& sandbox);

// Appends `value` as JSON. A template cannot create lists or records, so its input bounds the
// recursion.
void append_json(std::string& text, const Value& value, Sandbox& sandbox);

// A function of the language, or one that Ollama adds.
struct Function {
  std::string_view name;
  size_t min_argument_count;
  size_t max_argument_count;
  // Null for `and` and `or`, which short-circuit.
  Value (*call)(std::span<const Value> arguments, Sandbox& sandbox);
};

const Function* find_function(std::string_view name);

}  // namespace temper::go
