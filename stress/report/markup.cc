#include "stress/report/markup.h"

#include <utf8proc.h>

#include <cstdint>

namespace temper::stress {
namespace {

bool is_printable(int32_t code_point) {
  // Bidirectional controls could display a command in a different order than it runs.
  const bool is_bidi_control = (code_point >= 0x202a && code_point <= 0x202e) ||
                               (code_point >= 0x2066 && code_point <= 0x2069);
  return code_point == '\n' || code_point == '\t' ||
         (code_point >= ' ' && (code_point < 0x7f || code_point > 0x9f) && code_point != 0xfffe &&
          code_point != 0xffff && !is_bidi_control);
}

}  // namespace

Markup::Markup(std::string_view text) {
  source_.reserve(text.size());
  while (!text.empty()) {
    int32_t code_point = -1;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()),
                                         static_cast<utf8proc_ssize_t>(text.size()), &code_point);
    const std::string_view bytes = text.substr(0, length > 0 ? static_cast<size_t>(length) : 1);
    text.remove_prefix(bytes.size());
    if (length <= 0 || !is_printable(code_point)) {
      for (const char byte : bytes) source_ += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
    } else if (code_point == '&' || code_point == '<' || code_point == '>' || code_point == '"' ||
               code_point == '\'') {
      source_ += fmt::format("&#{};", code_point);
    } else {
      source_ += bytes;
    }
  }
}

}  // namespace temper::stress
