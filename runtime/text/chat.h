// The input of a chat template: messages, tools and options.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace temper {

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // A JSON Schema.
  bool is_strict = false;  // If set, a schema keyword that cannot be enforced is an error.
};

struct ToolCall {
  bool operator==(const ToolCall&) const = default;

  std::string name;
  std::string arguments;  // A JSON object.
  std::string id = {};
};

struct ChatMessage {
  std::string role;  // "system", "user", "assistant" or "tool".
  std::string content;
  std::string thinking = {};
  std::vector<ToolCall> tool_calls = {};
  // These two identify the call whose result a "tool" message is.
  std::string tool_name = {};
  std::string tool_call_id = {};
  // In base64. A stored model's images are preserved, but a chat that has any is rejected.
  std::vector<std::string> images = {};
};

struct ChatOptions {
  // Ends the prompt where the assistant's completion starts: inside the final message if that is
  // the assistant's and has no tool calls, and otherwise in a new turn.
  bool add_generation_prompt = true;
  std::optional<bool> enable_thinking;  // If unset, the template's default applies.
  std::string thinking_level = {};      // "low", "medium", "high" or empty.
  std::vector<Tool> tools = {};
  std::string template_arguments = {};  // A JSON object of Jinja variables, or empty.
  std::string completion_prefix = {};   // Appended to the prompt.
};

}  // namespace temper
