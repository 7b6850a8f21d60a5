#include "runtime/formats/strict_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/base/suggestion.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

using Kind = Json::Kind;

// Whether `value` is an integer that was parsed as a real, such as 1e7 or one over 63 bits.
bool is_integral_real(Json value) {
  return value.get_kind() == Kind::real && std::trunc(value.get_number()) == value.get_number();
}

std::string describe_value(Json value) {
  switch (value.get_kind()) {
    case Kind::null: return "null";
    case Kind::boolean: return fmt::to_string(value.get_boolean());
    case Kind::integer: return fmt::to_string(value.get_integer());
    case Kind::real: return fmt::to_string(value.get_number());
    case Kind::string: return '"' + make_printable(value.get_string()) + '"';
    case Kind::list: return value.size() == 0 ? "an empty list" : "a list";
    case Kind::object: break;
  }
  return "an object";
}

}  // namespace

bool JsonValue::get_boolean() const {
  if (value_.get_kind() != Kind::boolean) throw_expected("true or false");
  return value_.get_boolean();
}

std::string JsonValue::get_string() const {
  if (!is_string()) throw_expected("a string");
  return std::string(value_.get_string());
}

uint64_t JsonValue::get_unsigned() const {
  if (get_integer() < 0 || get_number() > 0x1p64) throw_expected("a number from 0 to 2^64 - 1");
  if (value_.get_kind() == Kind::integer) return static_cast<uint64_t>(get_integer());
  return get_number() == 0x1p64 ? UINT64_MAX : static_cast<uint64_t>(get_number());
}

int64_t JsonValue::get_integer() const {
  if (value_.get_kind() == Kind::integer) return value_.get_integer();
  if (!is_integral_real(value_)) throw_expected("an integer");
  return get_number() >= 0x1p63 ? INT64_MAX : static_cast<int64_t>(std::max(get_number(), -0x1p63));
}

double JsonValue::get_number() const {
  using Limits = std::numeric_limits<double>;
  if (value_.get_kind() == Kind::integer || value_.get_kind() == Kind::real)
    return value_.get_number();
  const std::string_view name = is_string() ? value_.get_string() : "";
  if (name == "nan") return Limits::quiet_NaN();
  if (name == "inf") return Limits::infinity();
  if (name == "-inf") return -Limits::infinity();
  throw_expected(R"(a number, "nan", "inf" or "-inf")");
}

std::vector<JsonValue> JsonValue::get_items() const {
  if (!is_list()) throw_expected("a list");
  std::vector<JsonValue> items;
  items.reserve(value_.size());
  for (const Json item : value_) items.emplace_back(item);
  return items;
}

std::vector<std::string> JsonValue::get_strings() const { return get_list(&JsonValue::get_string); }

size_t JsonValue::find_index(const std::vector<std::string_view>& names) const {
  const auto found = std::ranges::find(names, get_string());
  if (found == names.end()) throw_expected(fmt::format("one of {}", fmt::join(names, ", ")));
  return static_cast<size_t>(found - names.begin());
}

void JsonValue::throw_invalid(std::string_view cause) const {
  const std::string path = value_.get_path();
  fail(ErrorCode::invalid_argument, "{}{}{}", path, path.empty() ? "" : ": ", cause);
}

void JsonValue::throw_expected(std::string_view expected) const {
  throw_invalid(fmt::format("expected {}, but found {}", expected, describe_value(value_)));
}

JsonObject::JsonObject(JsonValue value) : value_(value) {
  if (value_.value_.get_kind() != Kind::object) value_.throw_expected("an object");
  known_keys_.reserve(32);
}

std::optional<JsonValue> JsonObject::find(std::string_view key) {
  known_keys_.push_back(key);
  if (found_count_ == value_.value_.size()) return std::nullopt;
  for (const Json member : value_.value_) {
    if (member.get_key() != key) continue;
    ++found_count_;
    return JsonValue(member);
  }
  return std::nullopt;
}

JsonValue JsonObject::require(std::string_view key) {
  std::optional<JsonValue> value = find(key);
  if (!value) value_.throw_invalid(fmt::format("the key \"{}\" is missing", key));
  return *value;
}

void JsonObject::reject_unknown_keys() const {
  if (found_count_ == value_.value_.size()) return;
  std::vector<std::string_view> unseen_keys = known_keys_;
  for (const Json member : value_.value_) {
    if (std::erase(unseen_keys, member.get_key()) > 0) continue;
    const std::string key = make_printable(member.get_key());
    value_.throw_invalid(std::ranges::count(known_keys_, key) > 0
                             ? fmt::format("the key \"{}\" is given twice", key)
                             : fmt::format("unknown key \"{}\"{}; the keys are {}", key,
                                           format_suggestion(key, known_keys_),
                                           fmt::join(known_keys_, ", ")));
  }
}

void read_document(std::string_view text, const std::string& source,
                   const std::function<void(JsonObject&)>& read) {
  try {
    const JsonDocument document(text, source);
    JsonObject root(JsonValue{document.get_root()});
    read(root);
  } catch (const Error& error) {
    // The parser's errors already name the source.
    const bool has_source_name = error.code() == ErrorCode::invalid_model;
    fail(ErrorCode::invalid_argument, "{}{}", has_source_name ? "" : source + ": ", error.what());
  }
}

}  // namespace temper
