#include "runtime/server/completion_fields.h"

#include "runtime/base/letter_case.h"
#include "runtime/formats/printable.h"
#include "runtime/server/fields.h"
#include "runtime/text/chat_json.h"

namespace temper::server {
namespace {

constexpr size_t kMaxToolCount = 512;
constexpr int64_t kMaxTopLogprobs = 20;

constexpr RequestSchema kMessageSchema = {
    .implemented =
        "role content thinking reasoning reasoning_content tool_calls name tool_name tool_call_id",
    .inert = "annotations",
    .unsupported = "images audio function_call refusal prefix"};

// Chat Completions nests a function's fields, and the other APIs do not.
Json get_function(Json tool) { return tool["function"].is_null() ? tool : tool["function"]; }

Tool read_tool(Json tool) {
  const std::string_view type = tool["type"].get_string_or("");
  if (!type.empty() && type != "function" && (type != "custom" || tool["input_schema"].is_null())) {
    fail(ErrorCode::unsupported, "Temper does not support tools of type '{}'",
         make_printable(type));
  }
  const Json function = get_function(tool);
  const Json schema = function[function["parameters"].is_null() ? "input_schema" : "parameters"];
  const std::string_view name = function["name"].get_string_or("");
  if (name.empty()) tool.throw_invalid("has a function without a name");
  return {std::string(name), std::string(function["description"].get_string_or("")),
          schema.size() == 0 ? R"({"type":"object","properties":{}})" : read_schema(schema),
          function["strict"].get_boolean_or(false)};
}

ToolChoice::Mode read_tool_mode(Json mode) {
  const std::string_view name = mode.get_string_or("auto");
  if (name == "none") return ToolChoice::Mode::none;
  if (name == "required") return ToolChoice::Mode::required;
  if (name != "auto") mode.throw_invalid("is not auto, none, required or a function");
  return ToolChoice::Mode::automatic;
}

JsonObjectText logprob_to_json(const Logprob& entry) {
  const std::vector<int> bytes(
      reinterpret_cast<const uint8_t*>(entry.bytes.data()),
      reinterpret_cast<const uint8_t*>(entry.bytes.data()) + entry.bytes.size());
  return {
      {"token", entry.bytes}, {"logprob", entry.logprob}, {"bytes", JsonText::make_array(bytes)}};
}

}  // namespace

std::string read_content(Json content) {
  if (content.get_kind() != Json::Kind::list) return std::string(content.get_string_or(""));
  std::string text;
  for (const Json part : content) {
    // The Responses API has input_text, output_text, summary_text and reasoning_text.
    if (const std::string_view type = part["type"].get_string();
        type != "text" && !type.ends_with("_text")) {
      fail(ErrorCode::unsupported, "Temper does not support content of type '{}'",
           make_printable(type));
    }
    text.append(text.empty() ? "" : "\n\n").append(part["text"].get_string());
  }
  return text;
}

std::string read_role(Json role) {
  std::string name = to_lower_case(role.get_string());
  if (name == "developer") return "system";
  // Most templates would silently omit a message with another role.
  if (name != "system" && name != "user" && name != "assistant" && name != "tool") {
    role.throw_invalid("is none of system, user, assistant and tool");
  }
  return name;
}

std::vector<ChatMessage> read_messages(Json messages) {
  if (messages.get_kind() == Json::Kind::object) messages.throw_invalid("is not a list");
  std::vector<ChatMessage> chat;
  for (const Json message : messages) {
    check_fields(message, kMessageSchema);
    chat.push_back({read_role(message["role"]), read_content(message["content"])});
    read_message_details(message, chat.back());
  }
  return chat;
}

std::vector<Tool> read_tools(Json tools) {
  if (tools.get_kind() == Json::Kind::object || tools.size() > kMaxToolCount) {
    tools.throw_invalid(fmt::format("is not a list of at most {} tools", kMaxToolCount));
  }
  std::vector<Tool> list;
  for (const Json tool : tools) list.push_back(read_tool(tool));
  return list;
}

ToolChoice read_tool_choice(Json body) {
  ToolChoice choice{.allows_parallel_calls = body["parallel_tool_calls"].get_boolean_or(true)};
  const Json field = body["tool_choice"];
  if (field.get_kind() != Json::Kind::object) {
    choice.mode = read_tool_mode(field);
  } else if (field["type"].get_string_or("") == "allowed_tools") {
    const Json allowed = field["allowed_tools"].is_null() ? field : field["allowed_tools"];
    for (const Json tool : allowed["tools"])
      choice.names.emplace_back(get_function(tool)["name"].get_string());
    if (choice.names.empty()) field.throw_invalid("allows no tools");
    choice.mode = read_tool_mode(allowed["mode"]);
  } else {
    choice = {
        ToolChoice::Mode::required, {std::string(get_function(field)["name"].get_string())}, false};
  }
  return choice;
}

std::string read_schema(Json schema) {
  if (schema.get_kind() != Json::Kind::object) schema.throw_invalid("is not a JSON Schema object");
  return serialize_json(schema);
}

std::string read_response_format(Json format) {
  const std::string_view type = format["type"].get_string_or(format.size() == 0 ? "text" : "");
  if (type == "text") return "";
  // Chat Completions nests the schema. llama.cpp's clients also give one with json_object.
  const Json schema = (format["json_schema"].is_null() ? format : format["json_schema"])["schema"];
  if (type == "json_object" && schema.is_null()) return std::string(kAnyObjectSchema);
  if (type != "json_object" && type != "json_schema") {
    format.throw_invalid("has a type that is none of text, json_object and json_schema");
  }
  return read_schema(schema);
}

void read_thinking(Json think, CompletionRequest& request) {
  if (think.is_null()) return;
  if (think.get_kind() == Json::Kind::string) {
    set_thinking_level(think.get_string(), request.chat);
  } else {
    request.chat.enable_thinking = think.get_boolean();
  }
  request.requires_thinking = request.chat.enable_thinking.value_or(false);
}

void read_template_arguments(Json body, ChatOptions& options) {
  const Json arguments = body["chat_template_kwargs"];
  // The output parser must know of these two.
  if (const Json level = arguments["reasoning_effort"]; !level.is_null()) {
    set_thinking_level(level.get_string(), options);
  }
  if (const Json enable = arguments["enable_thinking"]; !enable.is_null()) {
    options.enable_thinking = enable.get_boolean();
  }
  for (const Json argument : arguments) {
    const std::string_view name = argument.get_key();
    if (name == "messages" || name == "tools" || name == "add_generation_prompt") {
      argument.throw_invalid("cannot be set in chat_template_kwargs");
    }
    if (name != "reasoning_effort" && name != "enable_thinking" &&
        options.template_arguments.empty()) {
      options.template_arguments = serialize_json(arguments);
    }
  }
}

void read_sampling(Json body, Parameters& parameters) {
  for (const char* name :
       {"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"}) {
    if (!body[name].is_null()) parameters[name] = body[name].get_number();
  }
  for (const char* name : {"seed", "top_k"}) {
    if (!body[name].is_null()) parameters[name] = body[name].get_integer();
  }
  for (const char* name : {"max_tokens", "max_completion_tokens", "max_output_tokens"}) {
    if (!body[name].is_null()) parameters["num_predict"] = body[name].get_integer();
  }
  for (const char* name : {"stop", "stop_sequences"}) {
    if (!body[name].is_null()) parameters["stop"] = read_texts(body[name]);
  }
}

size_t read_top_logprob_count(Json count) {
  const int64_t value = count.is_null() ? 0 : count.get_integer();
  if (value < 0 || value > kMaxTopLogprobs)
    count.throw_invalid(fmt::format("is not from 0 to {}", kMaxTopLogprobs));
  return value;
}

std::optional<size_t> read_logprob_count(Json body) {
  const size_t count = read_top_logprob_count(body["top_logprobs"]);
  if (body["logprobs"].get_boolean_or(false)) return count;
  if (count > 0) body["top_logprobs"].throw_invalid("needs \"logprobs\": true");
  return std::nullopt;
}

JsonText logprobs_to_json(std::span<const Logprob> logprobs) {
  std::vector<JsonText> list;
  for (const Logprob& entry : logprobs) {
    std::vector<JsonText> alternatives;
    alternatives.reserve(entry.alternatives.size());
    for (const Logprob& alternative : entry.alternatives)
      alternatives.push_back(logprob_to_json(alternative));
    list.push_back(
        logprob_to_json(entry).add_member("top_logprobs", JsonText::make_array(alternatives)));
  }
  return JsonText::make_array(list);
}

void require_default_value(Json field, std::string_view default_value) {
  if (field.is_null() ||
      (field.get_kind() == Json::Kind::string && field.get_string() == default_value))
    return;
  fail(ErrorCode::unsupported, "Temper does not support {} other than '{}'", field.get_key(),
       default_value);
}

}  // namespace temper::server
