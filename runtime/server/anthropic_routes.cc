// Anthropic's Messages API.
#include "runtime/formats/printable.h"
#include "runtime/server/block_handler.h"
#include "runtime/server/completion_fields.h"
#include "runtime/server/fields.h"
#include "runtime/server/routes.h"
#include "runtime/text/chat_json.h"

namespace temper::server::routes {
namespace {

using Kind = OutputPart::Kind;

constexpr RequestSchema kMessagesSchema = {
    .implemented =
        "messages system stream max_tokens temperature top_p top_k min_p seed stop_sequences tools "
        "tool_choice thinking output_config output_format chat_template_kwargs",
    .inert = "metadata service_tier cache_control context_management",
    .unsupported = "mcp_servers container",
    .shared = kModelFields};

// Appends `json` to `messages`. Each of its tool results becomes a message before it.
void read_message(Json json, std::vector<ChatMessage>& messages) {
  ChatMessage message{read_role(json["role"])};
  const Json content = json["content"];
  if (content.get_kind() != Json::Kind::list) {
    message.content = content.get_string();
    return messages.push_back(std::move(message));
  }
  size_t result_count = 0;
  for (const Json block : content) {
    const std::string_view type = block["type"].get_string();
    if (type == "text") {
      message.content.append(message.content.empty() ? "" : "\n\n")
          .append(block["text"].get_string());
    } else if (type == "thinking") {
      message.thinking += block["thinking"].get_string();
    } else if (type == "tool_use") {
      message.tool_calls.push_back({std::string(block["name"].get_string()),
                                    read_tool_arguments(block["input"]),
                                    std::string(block["id"].get_string())});
    } else if (type == "tool_result") {
      ++result_count;
      messages.push_back({.role = "tool",
                          .content = (block["is_error"].get_boolean_or(false) ? "Error: " : "") +
                                     read_content(block["content"]),
                          .tool_call_id = std::string(block["tool_use_id"].get_string())});
    } else if (type != "redacted_thinking") {
      fail(ErrorCode::unsupported, "Temper does not support content of type '{}'",
           make_printable(type));
    }
  }
  if (result_count == 0 || result_count < content.size()) messages.push_back(std::move(message));
}

ToolChoice read_anthropic_tool_choice(Json field) {
  ToolChoice choice{.allows_parallel_calls =
                        !field["disable_parallel_tool_use"].get_boolean_or(false)};
  const std::string_view type = field["type"].get_string_or("auto");
  if (type == "tool") choice.names.emplace_back(field["name"].get_string());
  if (type == "tool" || type == "any") {
    choice.mode = ToolChoice::Mode::required;
  } else if (type == "none") {
    choice.mode = ToolChoice::Mode::none;
  } else if (type != "auto") {
    field.throw_invalid("has a type that is none of auto, any, tool and none");
  }
  return choice;
}

// Thinking is off unless the request enables it. Clients keep that setting when they switch models,
// so a model without thinking is no error.
void read_anthropic_thinking(Json body, ChatOptions& options) {
  const Json type = body["thinking"]["type"];
  if (type.is_null() && options.enable_thinking) return;
  const std::string_view name = type.get_string_or("disabled");
  if (name != "disabled" && name != "enabled" && name != "adaptive") {
    body["thinking"].throw_invalid("has a type that is none of enabled, adaptive and disabled");
  }
  options.enable_thinking = name != "disabled";
  if (const Json effort = body["output_config"]["effort"];
      name != "disabled" && !effort.is_null()) {
    set_thinking_level(effort.get_string(), options);
  }
}

JsonText block_to_json(const OutputPart& block) {
  switch (block.kind) {
    case Kind::thinking:
      return JsonObjectText{{"type", "thinking"}, {"thinking", block.text}, {"signature", ""}};
    case Kind::content: return JsonObjectText{{"type", "text"}, {"text", block.text}};
    case Kind::tool_call: break;
  }
  return JsonObjectText{{"type", "tool_use"},
                        {"id", block.call.id},
                        {"name", block.call.name},
                        {"input", JsonText::from_serialized(block.call.arguments)}};
}

const char* get_stop_reason(const CompletionResult& result) {
  if (result.ending.reason == FinishReason::length) return "max_tokens";
  if (!result.reply.message.tool_calls.empty()) return "tool_use";
  return result.ending.stop_string.empty() ? "end_turn" : "stop_sequence";
}

class MessagesHandler final : public BlockHandler {
 public:
  explicit MessagesHandler(Call& call) : BlockHandler(call) {
    call.parse_body([&](Json body) { read_fields(body); });
  }

  size_t count_tokens(Service& service) const {
    return service.count_prompt_tokens(options_, request_);
  }

 private:
  void read_fields(Json body) {
    check_fields(body, kMessagesSchema);
    options_ = read_request_options(body);
    read_sampling(body, options_.parameters);
    call_.set_streaming(body["stream"].get_boolean_or(false));
    if (std::string system = read_content(body["system"]); !system.empty()) {
      request_.messages.push_back({"system", std::move(system)});
    }
    if (body["messages"].size() == 0) body["messages"].throw_invalid("needs at least one message");
    for (const Json message : body["messages"]) read_message(message, request_.messages);
    request_.chat.tools = read_tools(body["tools"]);
    request_.tool_choice = read_anthropic_tool_choice(body["tool_choice"]);
    const Json format = body["output_config"]["format"];
    request_.schema = read_response_format(format.is_null() ? body["output_format"] : format);
    read_template_arguments(body, request_.chat);
    read_anthropic_thinking(body, request_.chat);
  }

  JsonObjectText make_message(const JsonText& stop_reason, const JsonText& stop_sequence,
                              const JsonText& usage) const {
    std::vector<JsonText> content;
    content.reserve(blocks_.size());
    for (const OutputPart& block : blocks_) content.push_back(block_to_json(block));
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", options_.model},
            {"content", JsonText::make_array(content)},
            {"stop_reason", stop_reason},
            {"stop_sequence", stop_sequence},
            {"usage", usage}};
  }

  JsonObjectText make_block_event(const char* type) const {
    return {{"type", type}, {"index", blocks_.size() - 1}};
  }

  void send_start(size_t prompt_token_count) override {
    const JsonObjectText usage{{"input_tokens", prompt_token_count}, {"output_tokens", 0}};
    call_.send({{"type", "message_start"}, {"message", make_message(nullptr, nullptr, usage)}});
  }

  void send_block_start() override {
    OutputPart empty_block = blocks_.back();
    empty_block.call.arguments = "{}";
    call_.send(make_block_event("content_block_start")
                   .add_member("content_block", block_to_json(empty_block)));
  }

  void send_block_delta(std::string_view text) override {
    JsonObjectText delta{{"type", "text_delta"}, {"text", text}};
    if (blocks_.back().kind == Kind::thinking)
      delta = {{"type", "thinking_delta"}, {"thinking", text}};
    if (blocks_.back().kind == Kind::tool_call)
      delta = {{"type", "input_json_delta"}, {"partial_json", text}};
    call_.send(make_block_event("content_block_delta").add_member("delta", delta));
  }

  void send_block_end() override { call_.send(make_block_event("content_block_stop")); }

  void finish_call(const CompletionResult& result) override {
    const Ending& ending = result.ending;
    const JsonText stop_sequence =
        ending.stop_string.empty() ? JsonText(nullptr) : JsonText(ending.stop_string);
    const JsonObjectText usage{
        {"input_tokens", ending.prompt_token_count - ending.reused_token_count},
        {"cache_read_input_tokens", ending.reused_token_count},
        {"output_tokens", ending.tokens.size()}};
    JsonObjectText record = make_message(get_stop_reason(result), stop_sequence, usage);
    if (call_.is_streaming()) {
      const JsonObjectText delta{{"stop_reason", get_stop_reason(result)},
                                 {"stop_sequence", stop_sequence}};
      call_.send({{"type", "message_delta"}, {"delta", delta}, {"usage", usage}});
      record = {{"type", "message_stop"}};
    }
    add_truncation_field(record, result.dropped);
    call_.finish(std::move(record));
  }

  std::string id_ = make_random_id("msg_");
};

}  // namespace

void handle_messages(Service& service, Call& call) { MessagesHandler(call).run(service); }

void handle_count_tokens(Service& service, Call& call) {
  const size_t token_count = MessagesHandler(call).count_tokens(service);
  call.set_streaming(false);
  call.finish({{"input_tokens", token_count}});
}

}  // namespace temper::server::routes
