#include "runtime/formats/json_writer.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace temper {
namespace {

std::string quote_string(std::string_view text) {
  // Most strings are keys and names, for which setting up the library's serializer dominates.
  const auto needs_no_escape = [](char byte) {
    return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
  };
  if (std::ranges::all_of(text, needs_no_escape)) return std::string("\"").append(text) + '"';
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

JsonText::JsonText(std::string_view text) : text_(quote_string(text)) {}

JsonText::JsonText(float number)
    : text_(std::isfinite(number) ? fmt::format("{}", number) : "null") {}

JsonText::JsonText(double number)
    : text_(std::isfinite(number) ? fmt::format("{}", number) : "null") {}

JsonObjectText::JsonObjectText(std::initializer_list<std::pair<std::string_view, JsonText>> members)
    : JsonText(from_serialized("{}")) {
  for (const auto& [key, value] : members) add_member(key, value);
}

JsonObjectText& JsonObjectText::add_member(std::string_view key, const JsonText& value) {
  text_.pop_back();
  if (text_.size() > 1) text_ += ',';
  text_.append(JsonText(key).get_text()).append(":").append(value.get_text()).append("}");
  return *this;
}

}  // namespace temper
