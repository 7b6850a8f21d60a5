#include "runtime/text/text_file.h"

#include <iconv.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

// Converts `bytes` to UTF-8 if they start with a UTF-16 byte order mark, as files saved by Windows
// PowerShell do.
std::string convert_utf16_to_utf8(std::string bytes) {
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return bytes;
  std::string text(bytes.size() / 2 * 3, '\0');
  char* input = bytes.data();
  char* output = text.data();
  size_t input_bytes_left = bytes.size();
  size_t output_bytes_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return bytes;
  iconv(converter, &input, &input_bytes_left, &output, &output_bytes_left);
  iconv_close(converter);
  text.resize(text.size() - output_bytes_left);
  return input_bytes_left == 0 ? text : bytes;
}

}  // namespace

std::string read_unchecked_text(const std::string& path, uint64_t max_bytes) {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  std::string text = convert_utf16_to_utf8(path == "-" ? read_standard_input(max_bytes)
                                                       : read_file(path, max_bytes));
  size_t output_size = 0;
  for (size_t offset = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
       offset < text.size(); ++offset) {
    if (text[offset] != '\r' || text[offset + 1] != '\n') text[output_size++] = text[offset];
  }
  text.resize(output_size);
  return text;
}

std::string read_text(const std::string& path, uint64_t max_bytes) {
  std::string text = read_unchecked_text(path, max_bytes);
  const size_t valid_size = std::min(unicode::get_valid_prefix_size(text), text.find('\0'));
  if (valid_size < text.size()) {
    fail(ErrorCode::invalid_argument,
         "{}, line {}: the byte 0x{:02x} is not UTF-8 text; save it as UTF-8",
         path == "-" ? "standard input" : path,
         std::ranges::count(std::string_view(text).substr(0, valid_size), '\n') + 1,
         static_cast<unsigned char>(text[valid_size]));
  }
  return text;
}

}  // namespace temper
