#include "runtime/text/go/value.h"

#include <array>
#include <charconv>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"

namespace temper::go {
namespace {

void print_list(const List& list, std::string& text, Sandbox& sandbox) {
  const std::span items(list.first, list.size);
  // Ollama prints .Tools as JSON, which is "null" if there are none.
  const auto* record = items.empty() ? nullptr : items.front().as<Record>();
  if (list.first == nullptr || (record != nullptr && record->json != nullptr)) {
    return append_json(text, list, sandbox);
  }
  const bool has_brackets = !list.is_type || items.size() > 1;
  sandbox.append(text, has_brackets ? "[" : "");
  for (const Value& item : items) {
    sandbox.append(text, &item == list.first ? "" : " ");
    print_value(item, text, sandbox);
  }
  sandbox.append(text, has_brackets ? "]" : "");
}

}  // namespace

Value Value::from_string(std::string text) {
  const auto owner = std::make_shared<const std::string>(std::move(text));
  return Text{*owner, owner};
}

bool Value::is_true() const {
  if (const auto* truth = as<bool>()) return *truth;
  if (const auto* integer = as<int64_t>()) return *integer != 0;
  if (const auto* real = as<double>()) return *real != 0;
  if (const auto* text = as<Text>()) return !text->view.empty();
  if (const auto* list = as<List>()) return list->size > 0;
  if (const auto* record = as<Record>()) return !record->members->empty();
  return !is_nil();
}

std::string_view Value::get_type_name() const {
  constexpr std::array kNames = {"nil",      "a boolean", "an integer", "a real number",
                                 "a string", "a list",    "a record"};
  return kNames[index()];
}

Value Value::get_field(std::string_view name) const {
  if (is_nil()) return {};
  if (const auto* record = as<Record>()) {
    for (const Member& member : *record->members) {
      if (member.name == name) return member.value;
    }
    if (record->is_map) return {};
  }
  fail(ErrorCode::invalid_model, "{} has no field {}", get_type_name(), make_printable(name));
}

void print_value(const Value& value, std::string& text, Sandbox& sandbox) {
  if (const auto* string = value.as<Text>()) {
    sandbox.append(text, string->view);
  } else if (const auto* truth = value.as<bool>()) {
    sandbox.append(text, *truth ? "true" : "false");
  } else if (const auto* integer = value.as<int64_t>()) {
    sandbox.append(text, std::to_string(*integer));
  } else if (const auto* real = value.as<double>()) {
    std::array<char, 32> digits{};
    const auto end = std::to_chars(digits.begin(), digits.end(), *real, std::chars_format::general);
    sandbox.append(text, {digits.data(), end.ptr});
  } else if (value.is_nil()) {
    sandbox.append(text, "<nil>");
  } else if (const auto* list = value.as<List>()) {
    print_list(*list, text, sandbox);
  } else if (const auto* record = value.as<Record>(); record->is_map || record->json != nullptr) {
    append_json(text, value, sandbox);
  } else {
    fail(ErrorCode::invalid_model, "{} cannot be printed; use range or json",
         value.get_type_name());
  }
}

}  // namespace temper::go
