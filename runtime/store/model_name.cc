#include "runtime/store/model_name.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

constexpr size_t kMaxPartLength = 80;
constexpr size_t kMaxHostLength = 255;

bool is_valid_part(std::string_view text, std::string_view allowed_punctuation,
                   size_t max_length = kMaxPartLength) {
  const auto is_word_character = [](unsigned char character) {
    return std::isalnum(character) != 0 || character == '_';
  };
  return !text.empty() && text.size() <= max_length && is_word_character(text.front()) &&
         std::ranges::all_of(text, [&](char character) {
           return is_word_character(character) ||
                  allowed_punctuation.find(character) != std::string_view::npos;
         });
}

// Moves the text after the last `separator` from `text` to `part`. Returns false if there is no
// separator.
bool split_off_last(std::string_view& text, char separator, std::string& part) {
  const size_t offset = text.rfind(separator);
  if (offset == std::string_view::npos) return false;
  part = text.substr(offset + 1);
  text = text.substr(0, offset);
  return true;
}

}  // namespace

std::optional<ModelName> ModelName::try_parse(std::string_view text) {
  ModelName name;
  const size_t last_separator = text.find_last_of(":/");
  if (last_separator != std::string_view::npos && text[last_separator] == ':') {
    split_off_last(text, ':', name.tag);
  }
  if (!split_off_last(text, '/', name.model)) {
    name.model = text;
  } else if (!split_off_last(text, '/', name.name_space)) {
    name.name_space = text;
  } else {
    name.host = strip_scheme(text);
    if (!is_host_name(name.host)) return std::nullopt;
  }
  if (!is_valid_part(name.name_space, "-") || !is_valid_part(name.model, "-.") ||
      !is_valid_part(name.tag, "-.")) {
    return std::nullopt;
  }
  return name;
}

ModelName ModelName::parse(std::string_view text) {
  std::optional<ModelName> name = try_parse(text);
  if (!name) {
    fail(ErrorCode::invalid_argument,
         "invalid model name '{}': write [HOST/][NAMESPACE/]MODEL[:TAG], each part of up to {} "
         "letters, digits, '_', '-' and '.'",
         make_printable(text), kMaxPartLength);
  }
  return *std::move(name);
}

std::string ModelName::to_string() const {
  if (!host.empty()) return fmt::format("{}/{}/{}:{}", host, name_space, model, tag);
  if (!equals_ignoring_case(name_space, kDefaultNamespace))
    return fmt::format("{}/{}:{}", name_space, model, tag);
  return fmt::format("{}:{}", model, tag);
}

bool equals_ignoring_case(std::string_view left, std::string_view right) {
  return left.size() == right.size() && to_lower_case(left) == to_lower_case(right);
}

bool is_host_name(std::string_view text) { return is_valid_part(text, "-.:", kMaxHostLength); }

std::string_view strip_scheme(std::string_view address) {
  for (const std::string_view scheme : {"http://", "https://"}) {
    if (address.starts_with(scheme)) return address.substr(scheme.size());
  }
  return address;
}

}  // namespace temper
