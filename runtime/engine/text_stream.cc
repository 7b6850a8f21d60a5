#include "runtime/engine/text_stream.h"

#include <algorithm>
#include <bit>

#include "runtime/base/error.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

// Returns whether `bytes` is a UTF-8 lead byte followed by too few continuation bytes.
bool is_incomplete_character(std::string_view bytes) {
  const auto count_leading_ones = [](char byte) {
    return std::countl_one(static_cast<uint8_t>(byte));
  };
  const int expected_length = count_leading_ones(bytes.front());
  return expected_length <= 4 && std::ssize(bytes) < expected_length &&
         std::ranges::all_of(
             bytes.substr(1), [&](char byte) { return count_leading_ones(byte) == 1; });
}

// Returns the offset of the longest suffix of `text` that is a prefix of `stop`.
size_t find_overlap_start(std::string_view text, std::string_view stop) {
  size_t start = text.size() - std::min(text.size(), stop.size());
  while (!stop.starts_with(text.substr(start))) ++start;
  return start;
}

}  // namespace

TextStream::TextStream(std::vector<std::string> stops) : stops_(std::move(stops)) {
  std::erase(stops_, "");
  const auto is_long = [](const std::string& stop) { return stop.size() > kMaxStopBytes; };
  if (stops_.size() > kMaxStopCount || std::ranges::any_of(stops_, is_long)) {
    fail(ErrorCode::limit_exceeded, "there may be at most {} stop strings, of {} bytes each",
         kMaxStopCount, kMaxStopBytes);
  }
}

std::string TextStream::push(std::string_view bytes, bool can_stop) {
  if (has_stopped()) return "";
  buffer_ += bytes;
  if (!can_stop) return take_prefix(buffer_.size(), false);
  size_t stop_offset = std::string::npos;
  size_t final_length = buffer_.size();
  for (const std::string& stop : stops_) {
    if (const size_t offset = buffer_.find(stop); offset < stop_offset) {
      stop_offset = offset;
      matched_stop_ = stop;
    }
    final_length = std::min(final_length, find_overlap_start(buffer_, stop));
  }
  if (stop_offset == std::string::npos) return take_prefix(final_length, false);
  buffer_.resize(stop_offset);
  return finish();
}

std::string TextStream::finish() { return take_prefix(buffer_.size(), true); }

std::string TextStream::take_prefix(size_t count, bool is_last) {
  std::string text;
  std::string_view rest(buffer_.data(), count);
  while (!rest.empty() && (is_last || !is_incomplete_character(rest))) {
    const auto [code, length] = unicode::decode_first_character(rest);
    text += code == unicode::kInvalid ? "\uFFFD" : rest.substr(0, length);
    rest.remove_prefix(length);
  }
  buffer_.erase(0, count - rest.size());
  return text;
}

}  // namespace temper
