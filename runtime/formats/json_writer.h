// Writes compact JSON, with an object's members in the order given.
#pragma once

#include <fmt/core.h>

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

namespace temper {

// One serialized JSON value. It is always valid: bytes that are not UTF-8 become U+FFFD, and a
// non-finite number becomes null.
class JsonText {
 public:
  JsonText(std::nullptr_t) : text_("null") {}
  JsonText(std::string_view text);
  JsonText(const char* text) : JsonText(std::string_view(text)) {}
  JsonText(const std::string& text) : JsonText(std::string_view(text)) {}
  JsonText(float number);
  JsonText(double number);
  // Also accepts bool.
  template <std::integral Integer>
  JsonText(Integer number) : text_(fmt::format("{}", number)) {}

  // Wraps `json`, which must be valid JSON, without escaping it.
  static JsonText from_serialized(std::string json) {
    JsonText value(nullptr);
    value.text_ = std::move(json);
    return value;
  }

  // Returns a JSON array of `items`, each of which must convert to JsonText.
  template <class Items = std::initializer_list<JsonText>>
  static JsonText make_array(const Items& items) {
    std::string json = "[";
    for (const auto& item : items)
      json.append(json.size() > 1 ? "," : "").append(JsonText(item).text_);
    return from_serialized(std::move(json += ']'));
  }

  const std::string& get_text() const { return text_; }

 protected:
  std::string text_;
};

class JsonObjectText : public JsonText {
 public:
  JsonObjectText(std::initializer_list<std::pair<std::string_view, JsonText>> members = {});

  JsonObjectText& add_member(std::string_view key, const JsonText& value);
};

}  // namespace temper
