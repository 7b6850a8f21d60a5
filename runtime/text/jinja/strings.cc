// The methods of Python's str that templates use.
#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "runtime/text/jinja/operations.h"
#include "runtime/text/unicode.h"

namespace temper::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;
constexpr size_t kScannedBytesPerStep = 8;

// Python's str.isspace() also includes the four ASCII separators.
bool is_space(int32_t code) { return unicode::is_space(code) || (code >= 0x1c && code <= 0x1f); }

std::string_view strip_text(Sandbox& sandbox, std::string_view text, const Value& characters,
                            bool at_start, bool at_end) {
  const auto is_stripped = [&](std::string_view character) {
    sandbox.charge_steps(1);
    return characters.is_absent()
               ? is_space(unicode::decode_first_character(character).code)
               : find_text(sandbox, characters.as_text(), character) != kNotFound;
  };
  while (at_start && !text.empty()) {
    const size_t bytes = unicode::decode_first_character(text).bytes;
    if (!is_stripped(text.substr(0, bytes))) break;
    text.remove_prefix(bytes);
  }
  while (at_end && !text.empty()) {
    const size_t bytes = unicode::decode_last_character(text).bytes;
    if (!is_stripped(text.substr(text.size() - bytes))) break;
    text.remove_suffix(bytes);
  }
  return text;
}

std::vector<Value> split_text(Sandbox& sandbox, std::string_view text, const Value& separator,
                              const Value& limit) {
  std::vector<Value> parts;
  int64_t remaining_splits = limit.is_absent() ? -1 : limit.as_integer();
  const auto try_split = [&] {
    if (remaining_splits <= 0) return remaining_splits < 0;
    --remaining_splits;
    return true;
  };
  if (separator.is_absent()) {
    while (!(text = strip_text(sandbox, text, {}, true, false)).empty()) {
      size_t size = try_split() ? 0 : text.size();
      while (size < text.size() &&
             !is_space(unicode::decode_first_character(text.substr(size)).code))
        ++size;
      sandbox.append(parts, Value::from_string_view(text.substr(0, size)));
      text.remove_prefix(size);
    }
    return parts;
  }
  if (separator.as_text().empty()) fail(ErrorCode::invalid_argument, "the separator is empty");
  for (size_t offset = 0;
       try_split() && (offset = find_text(sandbox, text, separator.text)) != kNotFound;) {
    sandbox.append(parts, Value::from_string_view(text.substr(0, offset)));
    text.remove_prefix(offset + separator.text.size());
  }
  parts.push_back(Value::from_string_view(text));
  return parts;
}

Value split_from_end(Sandbox& sandbox, std::string_view text, const Arguments& arguments) {
  const auto reverse_value = [&](const Value& value) {
    return value.is_absent() ? value : slice_value(sandbox, value, {}, {}, Value::from_integer(-1));
  };
  std::vector<Value> parts =
      split_text(sandbox, reverse_value(Value::from_string_view(text)).text,
                 reverse_value(arguments.get(0, "sep")), arguments.get(1, "maxsplit"));
  std::ranges::reverse(parts);
  for (Value& part : parts) part = reverse_value(part);
  return sandbox.make_list(std::move(parts));
}

Value split_lines(Sandbox& sandbox, std::string_view text) {
  const Value plain = sandbox.make_string(unicode::replace_all(text, "\r\n", "\n"));
  std::vector<Value> lines = split_text(sandbox, plain.text, Value::from_string_view("\n"), {});
  if (lines.back().text.empty()) lines.pop_back();
  return sandbox.make_list(std::move(lines));
}

Value join_strings(Sandbox& sandbox, std::string_view separator, std::span<const Value> parts) {
  std::string text;
  for (const Value& part : parts) {
    if (&part != parts.data()) sandbox.append(text, separator);
    sandbox.append(text, part.as_text());
  }
  return sandbox.make_string(std::move(text));
}

// Applies the str method `style`: upper, lower, capitalize or title.
Value change_case(Sandbox& sandbox, std::string_view text, std::string_view style) {
  std::string changed;
  for (bool is_upper = style != "lower"; !text.empty();) {
    const auto [code, bytes] = unicode::decode_first_character(text);
    if (code == unicode::kInvalid) {
      changed += text.front();
    } else {
      unicode::append_code_point(changed,
                                 is_upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
      const bool is_cased = utf8proc_toupper(code) != utf8proc_tolower(code);
      is_upper = style == "upper" || (style == "title" && !is_cased);
    }
    text.remove_prefix(bytes);
  }
  return sandbox.make_string(std::move(changed));
}

// Implements str.format for {} and {NAME}.
Value format_braces(Sandbox& sandbox, std::string_view text, const Arguments& arguments) {
  std::string result;
  for (size_t next = 0, offset = 0; (offset = text.find_first_of("{}")) != kNotFound;) {
    const bool is_doubled = text.substr(offset + 1, 1) == text.substr(offset, 1);
    const size_t end = is_doubled ? offset + 1 : text.find('}', offset + 1);
    if (end == kNotFound) fail(ErrorCode::invalid_argument, "a format has an unmatched brace");
    sandbox.append(result, text.substr(0, is_doubled ? offset + 1 : offset));
    if (!is_doubled) {
      const std::string_view name = text.substr(offset + 1, end - offset - 1);
      const Value value = arguments.get(name.empty() ? next++ : kNotFound, name);
      if (value.is_undefined()) value.throw_type_mismatch("");
      sandbox.append(result, to_text(sandbox, value));
    }
    text.remove_prefix(end + 1);
  }
  return sandbox.make_string(result.append(text));
}

// Implements str.startswith if `at_start`, and otherwise str.endswith. `choices` is a string or a
// sequence of them.
bool has_affix(Sandbox& sandbox, std::string_view text, const Value& choices, bool at_start) {
  const std::span<const Value> affixes =
      choices.is_sequence() ? *choices.items : std::span(&choices, 1);
  return std::ranges::any_of(affixes, [&](const Value& affix) {
    sandbox.charge_steps(1 + affix.as_text().size() / kScannedBytesPerStep);
    return at_start ? text.starts_with(affix.text) : text.ends_with(affix.text);
  });
}

}  // namespace

size_t find_text(Sandbox& sandbox, std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (part.size() > text.size()) return kNotFound;
  const auto* found =
      static_cast<const char*>(memmem(text.data(), text.size(), part.data(), part.size()));
  const size_t offset = found == nullptr ? kNotFound : static_cast<size_t>(found - text.data());
  sandbox.charge_steps((std::min(offset, text.size()) + part.size()) / kScannedBytesPerStep);
  return offset;
}

std::optional<Value> call_string_method(Sandbox& sandbox, std::string_view name,
                                        std::string_view text, const Arguments& arguments) {
  const Value first = arguments.get(0, name == "split" ? "sep" : "chars");
  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    return Value::from_string_view(
        strip_text(sandbox, text, first, name != "rstrip", name != "lstrip"));
  }
  if (name == "startswith" || name == "endswith") {
    return Value::from_boolean(has_affix(sandbox, text, first, name == "startswith"));
  }
  if (name == "join") return join_strings(sandbox, text, get_elements(sandbox, first));
  sandbox.charge_steps(text.size() / kScannedBytesPerStep);
  if (name == "split")
    return sandbox.make_list(split_text(sandbox, text, first, arguments.get(1, "maxsplit")));
  if (name == "rsplit") return split_from_end(sandbox, text, arguments);
  if (name == "splitlines") return split_lines(sandbox, text);
  if (name == "format") return format_braces(sandbox, text, arguments);
  if (name == "count")
    return Value::from_integer(std::ssize(split_text(sandbox, text, first, {})) - 1);
  if (name == "replace") {
    return join_strings(sandbox, arguments.get(1).as_text(),
                        split_text(sandbox, text, Value::from_string_view(first.as_text()),
                                   arguments.get(2, "count")));
  }
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title") {
    return change_case(sandbox, text, name);
  }
  if (name != "find") return std::nullopt;
  const size_t offset = find_text(sandbox, text, first.as_text());
  return offset == kNotFound
             ? Value::from_integer(-1)
             : call_filter(sandbox, "length", Value::from_string_view(text.substr(0, offset)), {});
}

}  // namespace temper::jinja
