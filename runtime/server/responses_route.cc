// OpenAI's Responses API, without stored state.
#include "runtime/formats/printable.h"
#include "runtime/server/block_handler.h"
#include "runtime/server/completion_fields.h"
#include "runtime/server/fields.h"
#include "runtime/server/routes.h"
#include "runtime/text/chat_json.h"

namespace temper::server::routes {
namespace {

using Kind = OutputPart::Kind;

constexpr RequestSchema kResponsesSchema = {
    .implemented =
        "input instructions stream temperature top_p top_k min_p seed presence_penalty "
        "frequency_penalty max_output_tokens tools tool_choice parallel_tool_calls text reasoning "
        "think truncation include chat_template_kwargs",
    // max_tool_calls limits only built-in tools.
    .inert =
        "user safety_identifier metadata store service_tier prompt_cache_key "
        "prompt_cache_retention stream_options max_tool_calls",
    .unsupported = "previous_response_id conversation background prompt top_logprobs",
    .shared = kModelFields};

// Appends the input `item` to `messages`. The items of one assistant turn become one message.
void read_item(Json item, std::vector<ChatMessage>& messages) {
  const auto get_assistant_message = [&]() -> ChatMessage& {
    if (messages.empty() || messages.back().role != "assistant") messages.push_back({"assistant"});
    return messages.back();
  };
  const std::string_view type = item["type"].get_string_or("message");
  if (type == "message") {
    const std::string role = read_role(item["role"]);
    std::string& content =
        (role == "assistant" ? get_assistant_message() : messages.emplace_back(ChatMessage{role}))
            .content;
    const std::string text = read_content(item["content"]);
    content.append(content.empty() || text.empty() ? "" : "\n\n").append(text);
  } else if (type == "reasoning") {
    get_assistant_message().thinking +=
        read_content(item[is_field_set(item["content"]) ? "content" : "summary"]);
  } else if (type == "function_call") {
    get_assistant_message().tool_calls.push_back({std::string(item["name"].get_string()),
                                                  read_tool_arguments(item["arguments"]),
                                                  std::string(item["call_id"].get_string())});
  } else if (type == "function_call_output") {
    messages.push_back({.role = "tool",
                        .content = read_content(item["output"]),
                        .tool_call_id = std::string(item["call_id"].get_string())});
  } else {
    fail(ErrorCode::unsupported, "Temper does not support input items of type '{}'",
         make_printable(type));
  }
}

JsonText make_text_part(Kind kind, std::string_view text) {
  if (kind == Kind::thinking) return JsonObjectText{{"type", "summary_text"}, {"text", text}};
  return JsonObjectText{{"type", "output_text"},
                        {"text", text},
                        {"annotations", JsonText::make_array({})},
                        {"logprobs", JsonText::make_array({})}};
}

JsonText usage_to_json(const Ending& ending) {
  return JsonObjectText{
      {"input_tokens", ending.prompt_token_count},
      {"input_tokens_details", JsonObjectText{{"cached_tokens", ending.reused_token_count}}},
      {"output_tokens", ending.tokens.size()},
      {"output_tokens_details", JsonObjectText{{"reasoning_tokens", 0}}},
      {"total_tokens", ending.prompt_token_count + ending.tokens.size()}};
}

class ResponsesHandler final : public BlockHandler {
 public:
  explicit ResponsesHandler(Call& call) : BlockHandler(call) {
    call.parse_body([&](Json body) { read_fields(body); });
  }

 private:
  void read_fields(Json body) {
    check_fields(body, kResponsesSchema);
    options_ = read_request_options(body);
    read_sampling(body, options_.parameters);
    call_.set_streaming(body["stream"].get_boolean_or(false));
    if (body["truncation"].get_string_or("") == "auto") options_.allow_truncation = true;
    for (const Json name : body["include"]) {
      if (name.get_string().ends_with("logprobs"))
        fail(ErrorCode::unsupported, "Temper does not support logprobs on this route");
    }
    if (const std::string_view text = body["instructions"].get_string_or(""); !text.empty()) {
      request_.messages.push_back({"system", std::string(text)});
    }
    if (const Json input = body["input"]; input.get_kind() == Json::Kind::list) {
      for (const Json item : input) read_item(item, request_.messages);
      if (input.size() == 0) input.throw_invalid("is empty");
    } else {
      request_.messages.push_back({"user", std::string(input.get_string())});
    }
    request_.chat.tools = read_tools(body["tools"]);
    request_.tool_choice = read_tool_choice(body);
    request_.schema = read_response_format(body["text"]["format"]);
    require_default_value(body["text"]["verbosity"], "medium");
    read_template_arguments(body, request_.chat);
    read_thinking(body["reasoning"]["effort"], request_);
    read_thinking(body["think"], request_);
    request_.requires_thinking = false;  // Clients keep the setting when they switch models.

    using Default = std::pair<const char*, const char*>;
    for (const auto& [name, fallback] : {Default("instructions", "null"),
                                         {"max_output_tokens", "null"},
                                         {"metadata", "{}"},
                                         {"parallel_tool_calls", "true"},
                                         {"reasoning", "null"},
                                         {"temperature", "null"},
                                         {"text", R"({"format":{"type":"text"}})"},
                                         {"tool_choice", R"("auto")"},
                                         {"tools", "[]"},
                                         {"top_p", "null"},
                                         {"truncation", R"("disabled")"}}) {
      echoed_fields_.add_member(
          name,
          JsonText::from_serialized(body[name].is_null() ? fallback : serialize_json(body[name])));
    }
  }

  std::string get_item_id(size_t index) const {
    const Kind kind = blocks_[index].kind;
    const char* text_prefix = kind == Kind::thinking ? "rs" : "msg";
    return fmt::format("{}_{}_{}", kind == Kind::tool_call ? "fc" : text_prefix, id_, index);
  }

  JsonText make_item(size_t index, bool is_complete) const {
    const auto& [kind, text, call] = blocks_[index];
    JsonObjectText item{{"id", get_item_id(index)},
                        {"status", is_complete ? "completed" : "in_progress"}};
    if (kind == Kind::tool_call) {
      return item.add_member("type", "function_call")
          .add_member("call_id", call.id)
          .add_member("name", call.name)
          .add_member("arguments", is_complete ? call.arguments : "");
    }
    const JsonText parts =
        is_complete ? JsonText::make_array({make_text_part(kind, text)}) : JsonText::make_array({});
    if (kind == Kind::thinking)
      return item.add_member("type", "reasoning").add_member("summary", parts);
    return item.add_member("type", "message")
        .add_member("role", "assistant")
        .add_member("content", parts);
  }

  JsonObjectText make_response(std::string_view status, const JsonText& usage) const {
    std::vector<JsonText> output;
    output.reserve(blocks_.size());
    for (size_t index = 0; index < blocks_.size(); ++index)
      output.push_back(make_item(index, true));
    const JsonText details = status == "incomplete"
                                 ? JsonText(JsonObjectText{{"reason", "max_output_tokens"}})
                                 : nullptr;
    return JsonObjectText(echoed_fields_)
        .add_member("id", "resp_" + id_)
        .add_member("object", "response")
        .add_member("created_at", created_)
        .add_member("status", status)
        .add_member("model", options_.model)
        .add_member("output", JsonText::make_array(output))
        .add_member("error", nullptr)
        .add_member("incomplete_details", details)
        .add_member("store", false)
        .add_member("usage", usage);
  }

  JsonObjectText make_event(std::string_view name) {
    return {{"type", fmt::format("response.{}", name)}, {"sequence_number", event_count_++}};
  }

  JsonObjectText make_item_event(std::string_view name) {
    return make_event(name).add_member("output_index", blocks_.size() - 1);
  }

  // Returns the event "SUBJECT.`action`" for the text or, if `is_part`, the part of the last block.
  JsonObjectText make_content_event(std::string_view action, bool is_part = false) {
    const Kind kind = blocks_.back().kind;
    const char* subject = is_part ? "content_part" : "output_text";
    if (kind == Kind::thinking)
      subject = is_part ? "reasoning_summary_part" : "reasoning_summary_text";
    if (kind == Kind::tool_call) subject = "function_call_arguments";
    JsonObjectText event = make_item_event(fmt::format("{}.{}", subject, action));
    event.add_member("item_id", get_item_id(blocks_.size() - 1));
    if (kind == Kind::tool_call) return event;
    if (is_part) event.add_member("part", make_text_part(kind, blocks_.back().text));
    if (!is_part && kind == Kind::content) event.add_member("logprobs", JsonText::make_array({}));
    return event.add_member(kind == Kind::thinking ? "summary_index" : "content_index", 0);
  }

  void send_start(size_t /*prompt_token_count*/) override {
    for (const char* name : {"created", "in_progress"}) {
      call_.send(make_event(name).add_member("response", make_response("in_progress", nullptr)));
    }
  }

  void send_block_start() override {
    call_.send(make_item_event("output_item.added")
                   .add_member("item", make_item(blocks_.size() - 1, false)));
    if (blocks_.back().kind != Kind::tool_call)
      call_.send(make_content_event("added", /*is_part=*/true));
  }

  void send_block_delta(std::string_view delta) override {
    call_.send(make_content_event("delta").add_member("delta", delta));
  }

  void send_block_end() override {
    const auto& [kind, text, call] = blocks_.back();
    if (kind == Kind::tool_call) {
      call_.send(make_content_event("done")
                     .add_member("name", call.name)
                     .add_member("arguments", call.arguments));
    } else {
      call_.send(make_content_event("done").add_member("text", text));
      call_.send(make_content_event("done", /*is_part=*/true));
    }
    call_.send(make_item_event("output_item.done")
                   .add_member("item", make_item(blocks_.size() - 1, true)));
  }

  void finish_call(const CompletionResult& result) override {
    const char* status = result.ending.reason == FinishReason::length ? "incomplete" : "completed";
    JsonObjectText response = make_response(status, usage_to_json(result.ending));
    add_truncation_field(response, result.dropped);
    call_.finish(call_.is_streaming() ? make_event(status).add_member("response", response)
                                      : response);
  }

  std::string id_ = make_random_id("");
  int64_t created_ = to_unix_seconds(std::chrono::system_clock::now());
  JsonObjectText echoed_fields_;
  size_t event_count_ = 0;
};

}  // namespace

void handle_responses(Service& service, Call& call) { ResponsesHandler(call).run(service); }

}  // namespace temper::server::routes
