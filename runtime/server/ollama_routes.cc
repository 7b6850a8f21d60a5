#include "runtime/server/completion_fields.h"
#include "runtime/server/fields.h"
#include "runtime/server/routes.h"
#include "runtime/text/chat_json.h"
#include "runtime/text/go_template.h"

namespace temper::server::routes {
namespace {

constexpr std::string_view kUnsupportedCompletionFields =
    "images shift runner width height steps _debug_render_only";
constexpr RequestSchema kGenerateSchema = {
    .implemented =
        "prompt suffix system template context raw stream think format logprobs top_logprobs "
        "chat_template_kwargs",
    .unsupported = kUnsupportedCompletionFields,
    .shared = kModelFields};
// A chat always uses the template, in Ollama too.
constexpr RequestSchema kChatSchema = {
    .implemented =
        "messages tools tool_choice parallel_tool_calls stream think format logprobs top_logprobs "
        "chat_template_kwargs",
    .inert = "raw",
    .unsupported = kUnsupportedCompletionFields,
    .shared = kModelFields};
constexpr RequestSchema kEmbedSchema = {
    .implemented = "input dimensions", .unsupported = "runner", .shared = kModelFields};
constexpr RequestSchema kLegacyEmbeddingsSchema = {
    .implemented = "prompt", .unsupported = "runner", .shared = kModelFields};

int64_t to_nanoseconds(Seconds time) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

std::string read_format(Json format) {
  if (format.is_null()) return "";
  if (format.get_kind() != Json::Kind::string) return read_schema(format);
  if (format.get_string() == "json") return std::string(kAnyObjectSchema);
  if (!format.get_string().empty())
    format.throw_invalid("is neither \"json\" nor a JSON Schema object");
  return "";
}

// Handles /api/generate and /api/chat, which differ in their input fields and in the field that
// contains the generated text.
struct CompletionHandler {
  void read_common_fields(Json body, Call& call) {
    check_fields(body, is_chat ? kChatSchema : kGenerateSchema);
    options = read_request_options(body);
    call.set_streaming(body["stream"].get_boolean_or(true));
    read_template_arguments(body, request.chat);
    read_thinking(body["think"], request);
    request.schema = read_format(body["format"]);
    request.top_logprob_count = read_logprob_count(body);
  }

  // `first_call_index` is the number of tool calls in earlier records.
  JsonObjectText make_record(bool is_done, const Reply& reply = {},
                             size_t first_call_index = 0) const {
    JsonObjectText record{{"model", options.model},
                          {"created_at", format_time(std::chrono::system_clock::now())}};
    if (is_chat) {
      record.add_member("message", message_to_json(reply.message, first_call_index));
    } else {
      record.add_member("response", reply.message.content);
      if (!reply.message.thinking.empty()) record.add_member("thinking", reply.message.thinking);
    }
    if (!reply.logprobs.empty()) record.add_member("logprobs", logprobs_to_json(reply.logprobs));
    return record.add_member("done", is_done);
  }

  // Handles a request without a prompt: unloads the model if `keep_alive` is 0, and otherwise loads
  // it.
  void load_or_unload(Service& service, Call& call) const {
    const bool should_unload = options.keep_alive == Seconds(0);
    should_unload ? service.unload_model(options.model)
                  : service.load_model(options, call.get_cancel_token());
    call.set_streaming(false);
    call.finish(make_record(true).add_member("done_reason", should_unload ? "unload" : "load"));
  }

  void run(Service& service, Call& call) const {
    if (request.messages.empty() && !request.raw) return load_or_unload(service, call);
    const Stopwatch stopwatch;
    size_t call_count = 0;
    CompletionSink sink;
    if (call.is_streaming()) {
      sink.on_part = [&](const OutputPart& part, std::span<const Logprob> logprobs) {
        const Reply delta = make_delta(part, logprobs);
        call.send(make_record(false, delta, call_count));
        call_count += delta.message.tool_calls.size();
      };
    }
    const CompletionResult result =
        service.generate_completion(options, request, call.get_cancel_token(), sink);
    const Ending& ending = result.ending;
    JsonObjectText final_record = make_record(true, call.is_streaming() ? Reply() : result.reply)
                                      .add_member("done_reason", get_name(ending.reason));
    if (!is_chat && !request.raw)
      final_record.add_member("context", JsonText::make_array(result.transcript));
    final_record.add_member("total_duration", to_nanoseconds(stopwatch.get_elapsed()))
        .add_member("load_duration", to_nanoseconds(result.wait_time))
        .add_member("prompt_eval_count", ending.prompt_token_count)
        .add_member("prompt_eval_duration", to_nanoseconds(ending.prompt_time))
        .add_member("eval_count", ending.tokens.size())
        .add_member("eval_duration", to_nanoseconds(ending.completion_time));
    add_truncation_field(final_record, result.dropped);
    call.finish(std::move(final_record));
  }

  bool is_chat = false;
  RequestOptions options;
  CompletionRequest request;
};

void read_prompt(Json body, CompletionRequest& request) {
  request.system = body["system"].get_string_or("");
  request.go_template = body["template"].get_string_or("");
  // Parse it now, so that a syntax error is reported as the request's and not the model's.
  if (!request.go_template.empty()) GoTemplate{request.go_template};
  request.context_tokens = read_tokens(body["context"]);
  const bool is_raw = body["raw"].get_boolean_or(false);
  if (is_raw &&
      !(request.system.empty() && request.go_template.empty() && request.context_tokens.empty())) {
    fail(ErrorCode::invalid_argument, "raw mode does not support template, system, or context");
  }
  const std::string prompt(body["prompt"].get_string_or(""));
  request.suffix = body["suffix"].get_string_or("");
  if (prompt.empty() && request.suffix.empty()) return;
  if (is_raw) {
    request.raw = prompt;
  } else {
    request.messages = {{"user", prompt}};
  }
}

}  // namespace

void handle_generate(Service& service, Call& call) {
  CompletionHandler handler;
  call.parse_body([&](Json body) {
    handler.read_common_fields(body, call);
    read_prompt(body, handler.request);
  });
  handler.run(service, call);
}

void handle_chat(Service& service, Call& call) {
  CompletionHandler handler{.is_chat = true};
  call.parse_body([&](Json body) {
    handler.read_common_fields(body, call);
    handler.request.messages = read_messages(body["messages"]);
    handler.request.chat.tools = read_tools(body["tools"]);
    handler.request.tool_choice = read_tool_choice(body);
  });
  handler.run(service, call);
}

void handle_embed(Service& service, Call& call) {
  const Stopwatch stopwatch;
  RequestOptions options;
  EmbeddingInputs inputs;
  call.parse_body([&](Json body) {
    check_fields(body, kEmbedSchema);
    options = read_request_options(body);
    inputs.read(body);
  });
  const EmbeddingResult result = inputs.embed(service, options, call.get_cancel_token());
  std::vector<JsonText> rows;
  rows.reserve(result.embeddings.size());
  for (const Embedding& embedding : result.embeddings)
    rows.push_back(JsonText::make_array(embedding));
  JsonObjectText response{{"model", options.model}, {"embeddings", JsonText::make_array(rows)}};
  if (!rows.empty()) {
    response.add_member("total_duration", to_nanoseconds(stopwatch.get_elapsed()))
        .add_member("load_duration", to_nanoseconds(result.wait_time))
        .add_member("prompt_eval_count", result.token_count);
  }
  add_overflow_fields(response, result);
  call.finish(std::move(response));
}

void handle_legacy_embeddings(Service& service, Call& call) {
  RequestOptions options;
  std::vector<TextOrTokens> texts;
  call.parse_body([&](Json body) {
    check_fields(body, kLegacyEmbeddingsSchema);
    options = read_request_options(body);
    if (const std::string_view text = body["prompt"].get_string_or(""); !text.empty()) {
      texts.emplace_back(std::string(text));
    }
  });
  const EmbeddingResult result = service.embed(options, texts, call.get_cancel_token());
  JsonObjectText response{
      {"embedding", JsonText::make_array(texts.empty() ? Embedding() : result.embeddings.front())}};
  add_overflow_fields(response, result);
  call.finish(std::move(response));
}

}  // namespace temper::server::routes
