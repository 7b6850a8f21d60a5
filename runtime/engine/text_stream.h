// Converts the bytes of generated tokens into streamable text, and detects stop strings.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace temper {

// All returned text is valid UTF-8, with U+FFFD for each invalid byte. It buffers an incomplete
// character, and any suffix that is a prefix of a stop string.
class TextStream {
 public:
  static constexpr size_t kMaxStopCount = 256;
  static constexpr size_t kMaxStopBytes = 1024;

  // Ignores empty strings in `stops`. Throws `limit_exceeded` beyond kMaxStopCount or
  // kMaxStopBytes.
  explicit TextStream(std::vector<std::string> stops);

  // Appends `bytes` and returns the text that is now final. A stop string and all that follows it
  // are dropped. Unless `can_stop`, stop strings in the text so far are ordinary text.
  std::string push(std::string_view bytes, bool can_stop = true);
  bool has_stopped() const { return !matched_stop_.empty(); }
  const std::string& get_matched_stop() const { return matched_stop_; }
  // Returns the buffered text.
  std::string finish();

 private:
  std::string take_prefix(size_t count, bool is_last);

  std::vector<std::string> stops_;
  std::string buffer_;
  std::string matched_stop_;
};

}  // namespace temper
