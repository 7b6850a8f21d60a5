// A prompt template in Go's text/template syntax, as Ollama's models have. It runs in a sandbox
// that limits time, size and nesting.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/text/chat_template.h"

namespace temper {

namespace go {
struct Program;
}

// Immutable and thread-safe.
class GoTemplate {
 public:
  // Parses `source`. A syntax error throws `invalid_model` with the line number.
  explicit GoTemplate(std::string_view source);

  // Returns whether the template accesses a field called `name`, which must be in lower case.
  bool uses_field(std::string_view name) const;

  // Returns the prompt for `messages`. A template that uses .Messages runs once. Any other runs
  // once per turn, with .System, .Prompt and .Response, and the last run stops after .Response. An
  // error in the template throws `invalid_model`, and exceeding a sandbox limit `limit_exceeded`.
  std::string render(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;
  // Returns the prompt for the text between `prefix` and `suffix`, which are .Prompt and .Suffix.
  std::string render_insertion(std::string_view prefix, std::string_view suffix) const;
  const std::string& get_source() const;

 private:
  std::shared_ptr<const go::Program> program_;
};

}  // namespace temper
