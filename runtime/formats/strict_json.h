// Strict reader for hand-edited JSON. Every error is `invalid_argument` and includes the path of
// the value, such as "nodes[3].shape".
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/formats/json.h"

namespace temper {

// A value in a JsonDocument, which must outlive it.
class JsonValue {
 public:
  explicit JsonValue(Json value) : value_(value) {}

  bool is_null() const { return value_.is_null(); }
  bool is_string() const { return value_.get_kind() == Json::Kind::string; }
  bool is_list() const { return value_.get_kind() == Json::Kind::list; }

  bool get_boolean() const;
  std::string get_string() const;
  uint64_t get_unsigned() const;  // Values from 2^63 up are rounded to a double.
  int64_t get_integer() const;    // Saturates, so that an out-of-range extent reaches the runtime.
  double get_number() const;      // Also accepts "nan", "inf" and "-inf".
  std::vector<JsonValue> get_items() const;
  std::vector<std::string> get_strings() const;

  // Returns the result of `read` for each item of this list.
  template <class Read>
  auto get_list(Read read) const {
    std::vector<std::decay_t<std::invoke_result_t<Read, const JsonValue&>>> values;
    for (const JsonValue& item : get_items()) values.push_back(std::invoke(read, item));
    return values;
  }

  // Returns the enumerator, from 0 to `last`, whose name equals this string.
  template <class Enum>
  Enum get_enum(Enum last) const {
    std::vector<std::string_view> names;
    for (size_t index = 0; index <= static_cast<size_t>(last); ++index) {
      names.push_back(get_name(static_cast<Enum>(index)));
    }
    return static_cast<Enum>(find_index(names));
  }

  // Returns `parse` of this string, and adds the value's path to any Error that it throws.
  template <class Parse>
  auto parse_with(Parse parse) const {
    const std::string source = get_string();
    try {
      return parse(source);
    } catch (const Error& error) {
      throw_invalid(error.what());
    }
  }

  [[noreturn]] void throw_invalid(std::string_view cause) const;
  [[noreturn]] void throw_expected(std::string_view expected) const;

 private:
  friend class JsonObject;

  size_t find_index(const std::vector<std::string_view>& names) const;

  Json value_;
};

// Records which keys were requested, so that reject_unknown_keys() can report the others.
class JsonObject {
 public:
  explicit JsonObject(JsonValue value);

  // Returns the member named `key`, which must outlive this object. require() throws if it is
  // absent.
  std::optional<JsonValue> find(std::string_view key);
  JsonValue require(std::string_view key);

  // Sets `target` to `read_value` of the member `key`. Leaves `target` unchanged if `key` is
  // absent.
  template <class Target, class Read>
  void read(std::string_view key, Target& target, Read read_value) {
    if (const std::optional<JsonValue> value = find(key)) target = std::invoke(read_value, *value);
  }

  // Throws for a key that was never requested, or that appears twice.
  void reject_unknown_keys() const;

 private:
  JsonValue value_;
  std::vector<std::string_view> known_keys_;
  size_t found_count_ = 0;
};

// Parses `text` and calls `read` with its root object. `source` names the text in errors.
void read_document(std::string_view text, const std::string& source,
                   const std::function<void(JsonObject&)>& read);

}  // namespace temper
