// Splits the text of a completion into thinking, content and tool calls, as it is generated.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/output/output_format.h"

namespace temper {

struct OutputPart {
  enum class Kind : uint8_t { thinking, content, tool_call };

  Kind kind = Kind::content;
  std::string text = {};
  ToolCall call = {};  // Complete, with compact arguments and no id.
};

// Appends `part` to the assistant's `message`.
void append_part(const OutputPart& part, ChatMessage& message);

// The concatenated parts do not depend on how the text is split into chunks. Markup and the
// whitespace around it are dropped, and so is a call that is incomplete or malformed.
class OutputParser {
 public:
  // `format` must outlive the parser.
  static std::unique_ptr<OutputParser> create(const OutputFormat& format);
  virtual ~OutputParser() = default;

  // Appends `text`, which must be valid UTF-8, and returns the parts that are now final.
  std::vector<OutputPart> push(std::string_view text);
  // Returns the parts that were buffered.
  std::vector<OutputPart> finish();

 protected:
  // Consumes a prefix of `rest_`. Returns false if it needs more text to go on.
  virtual bool advance() = 0;

  void emit_text(OutputPart::Kind kind, std::string_view text);
  void emit_call(const std::string& name, std::string_view arguments);
  // Removes the text before the first of `markers` from `rest_`, and appends it to `text`. Returns
  // whether there is a marker. If not, a suffix that may begin one stays.
  bool consume_until(std::span<const std::string> markers, std::string& text);

  std::string_view rest_;  // The text that has not been consumed.
  bool is_at_end_ = false;

 private:
  std::string buffer_;
  std::vector<OutputPart> parts_;
};

}  // namespace temper
