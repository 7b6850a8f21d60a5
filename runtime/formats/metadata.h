// A model's keys and values: those of a GGUF file, or of a JSON file such as config.json.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/file.h"

namespace temper {

// GGUF's value types. The enumerators have GGUF's numeric values.
enum class ValueType : uint32_t {
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  f32,
  boolean,
  string,
  list,
  u64,
  i64,
  f64
};

// A value in GGUF's encoding. It is decoded on access, so a vocabulary is never copied and a
// rewritten file preserves the exact type of each value.
struct EncodedValue {
  ValueType type;
  SharedBytes bytes;
};

// A map from keys to immutable values. Copies are cheap, and concurrent reads are safe.
class Metadata {
 public:
  using Entries = std::map<std::string, EncodedValue, std::less<>>;

  // `source` is the file name used in error messages.
  explicit Metadata(std::string source = "") : source_(std::move(source)) {}

  // Returns the value of `key`, or nullopt if it is missing. T is bool, int64_t, double,
  // std::string or std::string_view (valid until the key is modified), or a std::vector of int64_t,
  // double or std::string_view.
  //
  // Integers of any width and integral floats convert to int64_t, every number to double, booleans
  // in a list to 0 and 1, and a scalar to a list of one element. Any other conversion throws
  // `invalid_model`.
  template <class T>
  std::optional<T> find(std::string_view key) const;

  // Like find(), but throws `invalid_model` if `key` is missing.
  template <class T>
  T get(std::string_view key) const {
    std::optional<T> value = find<T>(key);
    if (!value) throw_invalid(key, "is missing");
    return *std::move(value);
  }

  template <class T>
  T get_or(std::string_view key, std::type_identity_t<T> fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  bool contains(std::string_view key) const { return entries_.contains(key); }
  std::optional<ValueType> find_type(std::string_view key) const;

  // Throws `invalid_model`: "SOURCE: key 'KEY' PROBLEM".
  [[noreturn]] void throw_invalid(std::string_view key, std::string_view problem) const;

  // Stores `value` under `key` with exactly the type T: bool, uint16_t, uint32_t, int32_t, int64_t,
  // float, double or std::string, or a std::vector of one of the last five.
  template <class T>
  void set(std::string key, const T& value);
  // Stores an already encoded `value`, which is not validated.
  void set_encoded(std::string key, EncodedValue value);
  void erase(const std::string& key) { entries_.erase(key); }

  const Entries& get_entries() const { return entries_; }
  const std::string& get_source() const { return source_; }

 private:
  std::string source_;
  Entries entries_;
};

// Reads the JSON file at `path` as flat metadata. Nested keys are joined by dots
// ("rope_scaling.factor"), and null counts as missing. A list of numbers, of booleans or of strings
// is one value; any other list is keyed by index ("0.type").
Metadata read_json_metadata(const std::string& path);

}  // namespace temper
