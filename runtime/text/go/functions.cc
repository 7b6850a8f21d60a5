// The functions that a Go template may call.
#include <algorithm>
#include <array>
#include <compare>
#include <ctime>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/go/value.h"

namespace temper::go {
namespace {

using Arguments = std::span<const Value>;

constexpr size_t kBytesPerStep = 64;

// Returns the alternative `Kind` of `value`. Throws `invalid_model` if it has another type.
template <class Kind>
const Kind& get_checked(const Value& value) {
  const Kind* alternative = value.as<Kind>();
  if (alternative == nullptr) {
    fail(ErrorCode::invalid_model, "got {}; expected {}", value.get_type_name(),
         Value(Kind{}).get_type_name());
  }
  return *alternative;
}

std::partial_ordering compare_values(const Value& left, const Value& right, Sandbox& sandbox) {
  if (const auto* integer = left.as<int64_t>()) return *integer <=> get_checked<int64_t>(right);
  if (const auto* real = left.as<double>()) return *real <=> get_checked<double>(right);
  const std::string_view text = get_checked<Text>(left).view;
  const std::string_view other = get_checked<Text>(right).view;
  sandbox.charge_steps(std::min(text.size(), other.size()) / kBytesPerStep);
  return text <=> other;
}

bool equals_any(Arguments arguments, Sandbox& sandbox) {
  const Value& left = arguments[0];
  return std::ranges::any_of(arguments.subspan(1), [&](const Value& right) {
    if (left.is_nil() || right.is_nil()) return left.index() == right.index();
    if (const auto* truth = left.as<bool>()) return *truth == get_checked<bool>(right);
    return std::is_eq(compare_values(left, right, sandbox));
  });
}

template <bool (*kPredicate)(std::partial_ordering)>
Value call_comparison(Arguments arguments, Sandbox& sandbox) {
  return kPredicate(compare_values(arguments[0], arguments[1], sandbox));
}

int64_t get_length(const Value& value) {
  if (const auto* text = value.as<Text>()) return std::ssize(text->view);
  if (const auto* map = value.as<Record>(); map != nullptr && map->is_map) {
    return std::ssize(*map->members);
  }
  return static_cast<int64_t>(get_checked<List>(value).size);
}

size_t get_checked_index(const Value& value, int64_t min_index, int64_t max_index) {
  const int64_t index = get_checked<int64_t>(value);
  if (index < min_index || index > max_index) {
    fail(ErrorCode::invalid_model, "the index {} is not between {} and {}", index, min_index,
         max_index);
  }
  return static_cast<size_t>(index);
}

Value call_index(Arguments arguments, Sandbox& /*sandbox*/) {
  Value value = arguments[0];
  for (const Value& key : arguments.subspan(1)) {
    if (value.as<Record>() != nullptr) {
      value = value.get_field(get_checked<Text>(key).view);
      continue;
    }
    const size_t offset = get_checked_index(key, 0, get_length(value) - 1);
    const auto* text = value.as<Text>();
    value = text != nullptr ? Value(int64_t{static_cast<uint8_t>(text->view[offset])})
                            : value.as<List>()->first[offset];
  }
  return value;
}

Value call_slice(Arguments arguments, Sandbox& /*sandbox*/) {
  const int64_t size = get_length(arguments[0]);
  const size_t stop = arguments.size() > 2 ? get_checked_index(arguments[2], 0, size) : size;
  const size_t start =
      arguments.size() > 1 ? get_checked_index(arguments[1], 0, static_cast<int64_t>(stop)) : 0;
  if (const auto* text = arguments[0].as<Text>()) {
    return Text{text->view.substr(start, stop - start), text->owner};
  }
  return List{get_checked<List>(arguments[0]).first + start, stop - start};
}

// Concatenates `arguments` as Go's Sprintln does if `is_line`, and otherwise as Sprint does, which
// puts spaces only between non-strings.
std::string join_values(Arguments arguments, bool is_line, Sandbox& sandbox) {
  std::string text;
  bool needs_space = false;
  for (const Value& value : arguments) {
    const bool is_spaced = is_line || value.as<Text>() == nullptr;
    if (needs_space && is_spaced) text += ' ';
    print_value(value, text, sandbox);
    needs_space = is_spaced;
  }
  if (is_line) text += '\n';
  return text;
}

// Returns the escape sequence for `byte`, or an empty string if it needs none.
using Escape = std::string (*)(unsigned char byte);

void append_escaped(std::string& text, std::string_view raw, Escape escape, Sandbox& sandbox) {
  sandbox.charge_steps(raw.size() / 4);
  size_t unescaped_start = 0;
  for (size_t offset = 0; offset < raw.size(); ++offset) {
    const std::string escaped = escape(raw[offset]);
    if (escaped.empty()) continue;
    sandbox.append(text, raw.substr(unescaped_start, offset - unescaped_start));
    sandbox.append(text, escaped);
    unescaped_start = offset + 1;
  }
  sandbox.append(text, raw.substr(unescaped_start));
}

bool contains_byte(unsigned char byte, std::string_view bytes) {
  return bytes.find(static_cast<char>(byte)) != std::string_view::npos;
}

// The escapes that JSON and Go's strings have in common.
std::string escape_with_backslash(unsigned char byte) {
  constexpr std::string_view kBytes = "\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  const size_t offset = kBytes.find(static_cast<char>(byte));
  return offset == std::string_view::npos ? "" : std::string{'\\', kLetters[offset]};
}

std::string escape_json_byte(unsigned char byte) {
  if (std::string escaped = escape_with_backslash(byte); !escaped.empty()) return escaped;
  return byte < ' ' || contains_byte(byte, "<>&") ? fmt::format("\\u{:04x}", byte) : "";
}

std::string escape_go_byte(unsigned char byte) {
  if (std::string escaped = escape_with_backslash(byte); !escaped.empty()) return escaped;
  return byte < ' ' || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : "";
}

std::string escape_html_byte(unsigned char byte) {
  switch (byte) {
    case '<': return "&lt;";
    case '>': return "&gt;";
    case '&': return "&amp;";
    default: return contains_byte(byte, "'\"") ? fmt::format("&#{};", byte) : "";
  }
}

std::string escape_js_byte(unsigned char byte) {
  if (contains_byte(byte, "\\'\"")) return {'\\', static_cast<char>(byte)};
  return byte < ' ' || contains_byte(byte, "<>&=") ? fmt::format("\\u{:04X}", byte) : "";
}

std::string escape_url_byte(unsigned char byte) {
  if (byte == ' ') return "+";
  return std::isalnum(byte) != 0 || contains_byte(byte, "-_.~") ? "" : fmt::format("%{:02X}", byte);
}

template <Escape kEscape>
Value call_escape(Arguments arguments, Sandbox& sandbox) {
  std::string text;
  append_escaped(text, join_values(arguments, false, sandbox), kEscape, sandbox);
  return Value::from_string(std::move(text));
}

void append_quoted(std::string& text, std::string_view raw, Escape escape, Sandbox& sandbox) {
  text += '"';
  append_escaped(text, raw, escape, sandbox);
  text += '"';
}

Value call_json(Arguments arguments, Sandbox& sandbox) {
  std::string text;
  append_json(text, arguments[0], sandbox);
  return Value::from_string(std::move(text));
}

Value call_printf(Arguments arguments, Sandbox& sandbox) {
  std::string_view format = get_checked<Text>(arguments[0]).view;
  std::string text;
  size_t next = 1;
  for (size_t offset = 0; (offset = format.find('%')) != std::string_view::npos;) {
    sandbox.append(text, format.substr(0, offset));
    const std::string_view verb = format.substr(offset, 2);
    format.remove_prefix(offset + verb.size());
    if (verb == "%%") {
      text += '%';
    } else if (next == arguments.size()) {
      fail(ErrorCode::invalid_model, "printf has no value for {}", make_printable(verb));
    } else if (verb == "%q") {
      append_quoted(text, get_checked<Text>(arguments[next++]).view, escape_go_byte, sandbox);
    } else if (verb == "%v" || verb == "%s" || verb == "%d" || verb == "%t") {
      print_value(arguments[next++], text, sandbox);
    } else {
      fail(ErrorCode::unsupported, "printf takes %s, %v, %d, %t and %q, not {}",
           make_printable(verb));
    }
  }
  if (next < arguments.size()) fail(ErrorCode::invalid_model, "printf has too many values");
  sandbox.append(text, format);
  return Value::from_string(std::move(text));
}

template <int kDaysAgo>
Value call_date(Arguments /*arguments*/, Sandbox& sandbox) {
  sandbox.charge_steps(100);
  const time_t time = std::time(nullptr) - time_t{kDaysAgo} * 24 * 60 * 60;
  tm day{};
  localtime_r(&time, &day);
  return Value::from_string(
      fmt::format("{}-{:02}-{:02}", day.tm_year + 1900, day.tm_mon + 1, day.tm_mday));
}

// Only a tool's property has a type narrower than "any".
Value call_to_type_script_type(Arguments arguments, Sandbox& /*sandbox*/) {
  const auto* record = arguments[0].as<Record>();
  return record != nullptr && record->json != nullptr ? arguments[0].get_field("ToTypeScriptType")
                                                      : Text{"any"};
}

constexpr size_t kUnlimited = SIZE_MAX;

constexpr auto kFunctions = std::to_array<Function>({
    {"and", 1, kUnlimited, nullptr},
    {"or", 1, kUnlimited, nullptr},
    {"not", 1, 1, [](Arguments values, Sandbox&) -> Value { return !values[0].is_true(); }},
    {"eq", 2, kUnlimited,
     [](Arguments values, Sandbox& sandbox) -> Value { return equals_any(values, sandbox); }},
    {"ne", 2, 2,
     [](Arguments values, Sandbox& sandbox) -> Value { return !equals_any(values, sandbox); }},
    {"lt", 2, 2, call_comparison<std::is_lt>},
    {"le", 2, 2, call_comparison<std::is_lteq>},
    {"gt", 2, 2, call_comparison<std::is_gt>},
    {"ge", 2, 2, call_comparison<std::is_gteq>},
    {"len", 1, 1, [](Arguments values, Sandbox&) -> Value { return get_length(values[0]); }},
    {"index", 1, kUnlimited, call_index},
    {"slice", 1, 3, call_slice},
    {"print", 0, kUnlimited,
     [](Arguments values, Sandbox& sandbox) {
       return Value::from_string(join_values(values, false, sandbox));
     }},
    {"println", 0, kUnlimited,
     [](Arguments values, Sandbox& sandbox) {
       return Value::from_string(join_values(values, true, sandbox));
     }},
    {"printf", 1, kUnlimited, call_printf},
    {"html", 0, kUnlimited, call_escape<escape_html_byte>},
    {"js", 0, kUnlimited, call_escape<escape_js_byte>},
    {"urlquery", 0, kUnlimited, call_escape<escape_url_byte>},
    {"json", 1, 1, call_json},
    {"currentDate", 0, kUnlimited, call_date<0>},
    {"yesterdayDate", 0, kUnlimited, call_date<1>},
    {"toTypeScriptType", 1, 1, call_to_type_script_type},
});

}  // namespace

void append_json(std::string& text, const Value& value, Sandbox& sandbox) {
  const auto append_separator = [&](char opening) {
    sandbox.append(text, text.back() == opening ? "" : ",");
  };
  const auto* list = value.as<List>();
  const auto* record = value.as<Record>();
  if (const auto* string = value.as<Text>()) {
    append_quoted(text, string->view, escape_json_byte, sandbox);
  } else if (list != nullptr && list->is_type && list->size == 1) {
    append_json(text, *list->first, sandbox);
  } else if (list != nullptr && list->first != nullptr) {
    text += '[';
    for (const Value& item : std::span(list->first, list->size)) {
      append_separator('[');
      append_json(text, item, sandbox);
    }
    text += ']';
  } else if (record != nullptr && record->json != nullptr) {
    append_json(text, *record->json, sandbox);
  } else if (record != nullptr) {
    text += '{';
    for (const Member& member : *record->members) {
      append_separator('{');
      append_quoted(text, member.name, escape_json_byte, sandbox);
      text += ':';
      append_json(text, member.value, sandbox);
    }
    text += '}';
  } else {
    print_value(value.is_nil() || list != nullptr ? Text{"null"} : value, text, sandbox);
  }
}

const Function* find_function(std::string_view name) {
  const auto* found = std::ranges::find(kFunctions, name, &Function::name);
  return found == kFunctions.end() ? nullptr : found;
}

}  // namespace temper::go
