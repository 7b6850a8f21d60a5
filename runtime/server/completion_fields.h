// Parsers and formatters for the fields of completion requests that several APIs share.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/formats/json.h"
#include "runtime/formats/json_writer.h"
#include "runtime/server/service.h"

namespace temper::server {

// Parses a string, or a list of text parts. Any other part, such as an image, is `unsupported`.
std::string read_content(Json content);
std::string read_role(Json role);
// Parses a list of Ollama's or OpenAI's chat messages.
std::vector<ChatMessage> read_messages(Json messages);

// Parses the function tools of any of the APIs.
std::vector<Tool> read_tools(Json tools);
// Reads `tool_choice` and `parallel_tool_calls` of `body`, as either OpenAI API defines them.
ToolChoice read_tool_choice(Json body);
// Parses a JSON Schema into its text.
std::string read_schema(Json schema);
// Returns the schema of {"type": "text" | "json_object" | "json_schema"}, which may be null.
std::string read_response_format(Json format);

// Parses a boolean or a level, if `think` is not null.
void read_thinking(Json think, CompletionRequest& request);
// Reads `chat_template_kwargs` of `body`. Call it before read_thinking(), which takes precedence.
void read_template_arguments(Json body, ChatOptions& options);

// Reads the sampling fields that OpenAI's and Anthropic's APIs have at the top level of `body`.
void read_sampling(Json body, Parameters& parameters);
// Reads the boolean `logprobs` and the count `top_logprobs` of `body`.
std::optional<size_t> read_logprob_count(Json body);
size_t read_top_logprob_count(Json count);
// Returns a list of {"token", "logprob", "bytes", "top_logprobs"}.
JsonText logprobs_to_json(std::span<const Logprob> logprobs);

// Throws `unsupported` unless `field` is absent or equals `default_value`.
void require_default_value(Json field, std::string_view default_value);

}  // namespace temper::server
