// The JSON form of chat messages and tools, which requests, the store and templates share.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/formats/json.h"
#include "runtime/formats/json_writer.h"
#include "runtime/text/chat.h"

namespace temper {

// Returns `value` as compact JSON. If given, `transform` is applied to each key and string.
std::string serialize_json(Json value,
                           const std::function<std::string(std::string_view)>& transform = {});

// Reads the arguments of a tool call: an object, or a string that contains one.
std::string read_tool_arguments(Json arguments);
// Reads a message of Ollama's or OpenAI's, other than its `role` and `content`, into `message`.
void read_message_details(Json json, ChatMessage& message);

// These two write Ollama's form, in which arguments are an object.
JsonText tool_call_to_json(const ToolCall& call, size_t index);
JsonObjectText message_to_json(const ChatMessage& message, size_t first_call_index = 0);
// Returns a list of {"type": "function", "function": {"name", "description", "parameters"}}.
JsonText tools_to_json(std::span<const Tool> tools);

}  // namespace temper
