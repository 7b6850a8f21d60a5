#include <openssl/evp.h>

#include <charconv>
#include <cmath>
#include <set>

#include "runtime/server/completion_fields.h"
#include "runtime/server/fields.h"
#include "runtime/server/routes.h"
#include "runtime/store/model_name.h"
#include "runtime/text/unicode.h"

namespace temper::server::routes {
namespace {

constexpr int64_t kMaxChoiceCount = 128;

// The inert fields identify a user, select billing, storage or caching, or only affect speed.
constexpr RequestSchema kCompletionSchema = {
    .implemented =
        "messages prompt suffix stream stream_options temperature top_p top_k min_p seed stop "
        "presence_penalty frequency_penalty max_tokens max_completion_tokens n best_of tools "
        "tool_choice parallel_tool_calls function_call response_format reasoning reasoning_effort "
        "chat_template_kwargs logprobs top_logprobs logit_bias modalities verbosity",
    .inert =
        "user safety_identifier metadata store service_tier prompt_cache_key "
        "prompt_cache_retention prediction",
    .unsupported = "functions audio web_search_options echo _debug_render_only",
    .shared = kModelFields};
constexpr RequestSchema kEmbeddingsSchema = {
    .implemented = "input dimensions encoding_format", .inert = "user", .shared = kModelFields};

void reject_unsupported_fields(Json body, bool is_chat) {
  check_fields(body, kCompletionSchema);
  for (const char* name : {is_chat ? "prompt" : "messages", is_chat ? "suffix" : "tools"}) {
    if (is_field_set(body[name])) body[name].throw_invalid("is not a field of this route");
  }
  // Without `functions`, "auto" is the same as "none".
  const Json function_call = body["function_call"];
  if (function_call.get_kind() != Json::Kind::string || function_call.get_string() != "auto") {
    require_default_value(function_call, "none");
  }
  require_default_value(body["verbosity"], "medium");
  for (const Json modality : body["modalities"]) require_default_value(modality, "text");
}

size_t read_choice_count(Json body) {
  const int64_t count = body["n"].is_null() ? 1 : body["n"].get_integer();
  if (count < 1 || count > kMaxChoiceCount)
    body["n"].throw_invalid(fmt::format("is not from 1 to {}", kMaxChoiceCount));
  if (const Json best_of = body["best_of"];
      !best_of.is_null() && best_of.get_integer() != 1 && best_of.get_integer() != count) {
    best_of.throw_invalid("must be 1 or equal n");
  }
  return count;
}

std::vector<TokenBias> read_logit_biases(Json biases) {
  std::vector<TokenBias> list;
  for (const Json entry : biases) {
    const std::string_view key = entry.get_key();
    Token token = -1;
    const char* end = std::from_chars(key.data(), key.data() + key.size(), token).ptr;
    if (token < 0 || end != key.data() + key.size() || std::abs(entry.get_number()) > 100) {
      biases.throw_invalid("must map token ids to numbers from -100 to 100");
    }
    list.push_back({token, static_cast<float>(entry.get_number())});
  }
  return list;
}

JsonText message_to_openai_json(const ChatMessage& message, bool has_role, size_t call_index) {
  const bool has_content = !message.content.empty() || message.tool_calls.empty();
  JsonObjectText json;
  if (has_role) json.add_member("role", "assistant");
  json.add_member("content", has_content ? JsonText(message.content) : nullptr);
  if (!message.thinking.empty()) json.add_member("reasoning", message.thinking);
  std::vector<JsonText> calls;
  calls.reserve(message.tool_calls.size());
  for (const ToolCall& call : message.tool_calls) {
    calls.push_back(JsonObjectText{
        {"id", call.id},
        {"index", call_index++},
        {"type", "function"},
        {"function", JsonObjectText{{"name", call.name}, {"arguments", call.arguments}}}});
  }
  if (!calls.empty()) json.add_member("tool_calls", JsonText::make_array(calls));
  return json;
}

// Returns the form of /v1/completions, and advances `offset`, which counts characters.
JsonText logprobs_to_legacy_json(std::span<const Logprob> logprobs, size_t& offset) {
  std::vector<JsonText> tokens;
  std::vector<JsonText> values;
  std::vector<JsonText> alternatives;
  std::vector<JsonText> offsets;
  for (const Logprob& entry : logprobs) {
    tokens.emplace_back(entry.bytes);
    values.emplace_back(entry.logprob);
    offsets.emplace_back(offset);
    offset += unicode::count_characters(entry.bytes);
    JsonObjectText top;
    std::set<std::string> keys;  // Partial characters have the same text.
    for (const Logprob& other : entry.alternatives) {
      if (keys.insert(JsonText(other.bytes).get_text()).second)
        top.add_member(other.bytes, other.logprob);
    }
    alternatives.push_back(top);
  }
  return JsonObjectText{{"tokens", JsonText::make_array(tokens)},
                        {"token_logprobs", JsonText::make_array(values)},
                        {"top_logprobs", JsonText::make_array(alternatives)},
                        {"text_offset", JsonText::make_array(offsets)}};
}

// Token counts, summed over the choices of a response.
struct Usage {
  // A prompt counts once, for its first choice.
  void add_result(const CompletionResult& result, bool is_first_choice) {
    completion_token_count += result.ending.tokens.size();
    if (!is_first_choice) return;
    prompt_token_count += result.ending.prompt_token_count;
    reused_token_count += result.ending.reused_token_count;
    dropped.message_count += result.dropped.message_count;
    dropped.token_count += result.dropped.token_count;
  }

  JsonText to_json() const {
    return JsonObjectText{
        {"prompt_tokens", prompt_token_count},
        {"completion_tokens", completion_token_count},
        {"total_tokens", prompt_token_count + completion_token_count},
        {"prompt_tokens_details", JsonObjectText{{"cached_tokens", reused_token_count}}}};
  }

  size_t prompt_token_count = 0;
  size_t reused_token_count = 0;
  size_t completion_token_count = 0;
  Truncation dropped;
};

// Returns the prompts of /v1/completions.
std::vector<TextOrTokens> read_prompts(Json prompt) {
  if (prompt.get_kind() != Json::Kind::list) return {std::string(prompt.get_string())};
  std::vector<TextOrTokens> prompts = read_inputs(prompt);
  if (prompts.empty()) prompt.throw_invalid("is empty");
  return prompts;
}

// Handles /v1/chat/completions and /v1/completions.
class CompletionHandler {
 public:
  CompletionHandler(Call& call, bool is_chat)
      : call_(call), is_chat_(is_chat), id_(make_random_id(is_chat ? "chatcmpl-" : "cmpl-")) {
    call.parse_body([&](Json body) { read_fields(body); });
  }

  void run(Service& service) {
    const size_t prompt_count = is_chat_ ? 1 : prompts_.size();
    for (size_t index = 1; index < prompt_count; ++index) {
      select_choice(index * choice_count_);
      service.count_prompt_tokens(options_, request_);  // Fails before any output.
    }
    Usage usage;
    std::vector<JsonText> choices;  // The finished choices that have not been sent.
    for (size_t index = 0; index < prompt_count * choice_count_; ++index) {
      if (call_.is_streaming() && !choices.empty())
        call_.send(make_record(std::exchange(choices, {})));
      choices.push_back(generate_choice(service, index, usage));
    }
    JsonObjectText final_record = make_record(choices);
    add_truncation_field(final_record, usage.dropped);
    if (call_.is_streaming() && include_usage_) {
      call_.send(std::exchange(final_record, make_record({})));
    }
    if (!call_.is_streaming() || include_usage_) final_record.add_member("usage", usage.to_json());
    call_.finish(std::move(final_record));
  }

 private:
  void read_fields(Json body) {
    reject_unsupported_fields(body, is_chat_);
    options_ = read_request_options(body);
    read_sampling(body, options_.parameters);
    call_.set_streaming(body["stream"].get_boolean_or(false));
    include_usage_ = body["stream_options"]["include_usage"].get_boolean_or(false);
    choice_count_ = read_choice_count(body);
    if (is_chat_) {
      request_.messages = read_messages(body["messages"]);
      if (request_.messages.empty()) body["messages"].throw_invalid("needs at least one message");
    } else {
      prompts_ = read_prompts(body["prompt"]);
      request_.suffix = body["suffix"].get_string_or("");
    }
    // In /v1/completions, `logprobs` is the count.
    request_.top_logprob_count = !is_chat_ && body["logprobs"].get_kind() == Json::Kind::integer
                                     ? read_top_logprob_count(body["logprobs"])
                                     : read_logprob_count(body);
    request_.logit_biases = read_logit_biases(body["logit_bias"]);
    request_.chat.tools = read_tools(body["tools"]);
    request_.tool_choice = read_tool_choice(body);
    request_.schema = read_response_format(body["response_format"]);
    read_template_arguments(body, request_.chat);
    read_thinking(body["reasoning_effort"], request_);
    read_thinking(body["reasoning"]["effort"], request_);
  }

  // Sets `request_` to that of choice `index`.
  void select_choice(size_t index) {
    request_.seed_offset = index % choice_count_;
    call_count_ = text_offset_ = 0;
    has_sent_role_ = false;
    if (is_chat_) return;
    const TextOrTokens& prompt = prompts_[index / choice_count_];
    request_.messages.clear();
    request_.tokens.clear();
    if (const auto* text = std::get_if<std::string>(&prompt)) {
      request_.messages = {{"user", *text}};
    } else {
      request_.tokens = std::get<std::vector<Token>>(prompt);
    }
  }

  // Generates choice `index` and adds it to `usage`. Returns it, without the parts that were
  // streamed.
  JsonText generate_choice(Service& service, size_t index, Usage& usage) {
    select_choice(index);
    CompletionSink sink;
    if (call_.is_streaming()) {
      sink.on_part = [&](const OutputPart& part, std::span<const Logprob> logprobs) {
        call_.send(make_record({make_choice(index, make_delta(part, logprobs), nullptr)}));
      };
    }
    const CompletionResult result =
        service.generate_completion(options_, request_, call_.get_cancel_token(), sink);
    usage.add_result(result, index % choice_count_ == 0);
    const bool has_called =
        result.ending.reason == FinishReason::stop && !result.reply.message.tool_calls.empty();
    return make_choice(index, call_.is_streaming() ? Reply() : result.reply,
                       has_called ? "tool_calls" : get_name(result.ending.reason));
  }

  JsonText make_choice(size_t index, const Reply& reply, const JsonText& finish_reason) {
    const ChatMessage& message = reply.message;
    JsonObjectText choice{{"index", index}};
    if (is_chat_) {
      // Clients concatenate the strings of all deltas, so only the first has the role.
      const bool has_role = !std::exchange(has_sent_role_, true);
      choice.add_member(call_.is_streaming() ? "delta" : "message",
                        message_to_openai_json(message, has_role, call_count_));
      call_count_ += message.tool_calls.size();
    } else {
      choice.add_member("text", message.content);
      if (!message.thinking.empty()) choice.add_member("reasoning", message.thinking);
    }
    if (request_.top_logprob_count) {
      choice.add_member(
          "logprobs", is_chat_
                          ? JsonText(JsonObjectText{{"content", logprobs_to_json(reply.logprobs)}})
                          : logprobs_to_legacy_json(reply.logprobs, text_offset_));
    }
    return choice.add_member("finish_reason", finish_reason);
  }

  JsonObjectText make_record(const std::vector<JsonText>& choices) const {
    const char* chat_object = call_.is_streaming() ? "chat.completion.chunk" : "chat.completion";
    return {{"id", id_},
            {"object", is_chat_ ? chat_object : "text_completion"},
            {"created", created_},
            {"model", options_.model},
            {"system_fingerprint", "fp_temper"},
            {"choices", JsonText::make_array(choices)}};
  }

  Call& call_;
  bool is_chat_;
  std::string id_;
  int64_t created_ = to_unix_seconds(std::chrono::system_clock::now());
  RequestOptions options_;
  CompletionRequest request_;
  std::vector<TextOrTokens> prompts_;  // Only for /v1/completions.
  size_t choice_count_ = 1;            // For each prompt.
  // The tool calls and the characters of the current choice that have been written.
  size_t call_count_ = 0;
  size_t text_offset_ = 0;
  bool has_sent_role_ = false;
  bool include_usage_ = false;
};

// Encodes `embedding` as little-endian floats in base64.
std::string to_base64(const Embedding& embedding) {
  const size_t bytes = embedding.size() * sizeof(float);
  std::string text((bytes + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(embedding.data()),
                  static_cast<int>(bytes));
  return text;
}

JsonText model_to_json(const ModelSummary& model, std::string_view id) {
  return JsonObjectText{{"id", id},
                        {"object", "model"},
                        {"created", to_unix_seconds(model.modified)},
                        {"owned_by", ModelName::parse(model.name).name_space}};
}

}  // namespace

void handle_chat_completions(Service& service, Call& call) {
  CompletionHandler(call, /*is_chat=*/true).run(service);
}

void handle_completions(Service& service, Call& call) {
  CompletionHandler(call, /*is_chat=*/false).run(service);
}

void handle_embeddings(Service& service, Call& call) {
  RequestOptions options;
  EmbeddingInputs inputs;
  bool is_base64 = false;
  call.parse_body([&](Json body) {
    check_fields(body, kEmbeddingsSchema);
    options = read_request_options(body);
    inputs.read(body);
    if (inputs.is_empty()) body["input"].throw_invalid("is empty");
    const Json format = body["encoding_format"];
    is_base64 = format.get_string_or("") == "base64";
    if (!is_base64 && format.get_string_or("float") != "float")
      format.throw_invalid("is not float or base64");
  });
  const EmbeddingResult result = inputs.embed(service, options, call.get_cancel_token());
  std::vector<JsonText> data;
  data.reserve(result.embeddings.size());
  for (const Embedding& embedding : result.embeddings) {
    data.push_back(JsonObjectText{
        {"object", "embedding"},
        {"embedding", is_base64 ? JsonText(to_base64(embedding)) : JsonText::make_array(embedding)},
        {"index", data.size()}});
  }
  JsonObjectText response{{"object", "list"},
                          {"data", JsonText::make_array(data)},
                          {"model", options.model},
                          {"usage", JsonObjectText{{"prompt_tokens", result.token_count},
                                                   {"total_tokens", result.token_count}}}};
  add_overflow_fields(response, result);
  call.finish(std::move(response));
}

void handle_list_models(Service& service, Exchange& exchange) {
  std::vector<JsonText> data;
  for (const ModelSummary& summary : service.get_store().list_models()) {
    data.push_back(model_to_json(summary, summary.name));
  }
  exchange.respond(
      200, kJsonType,
      JsonObjectText{{"object", "list"}, {"data", JsonText::make_array(data)}}.get_text());
}

void handle_get_model(Service& service, Exchange& exchange) {
  const std::string id = exchange.get_path().substr(kModelsPath.size());
  exchange.respond(200, kJsonType, model_to_json(service.get_store().get_model(id), id).get_text());
}

}  // namespace temper::server::routes
