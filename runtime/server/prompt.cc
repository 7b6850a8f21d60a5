#include "runtime/server/prompt.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/engine/conversation.h"
#include "runtime/text/go_template.h"

namespace temper::server {
namespace {

// A shorter text is tokenized completely, so that the error can give its token count.
constexpr size_t kMinOversizedBytes = 2 * kMiB;

// The tokens for filling in the middle, which a vocabulary may have without a template for them.
constexpr std::array<std::string_view, 3> kInsertionTokens = {"<|fim_prefix|>", "<|fim_suffix|>",
                                                              "<|fim_middle|>"};

bool has_insertion_tokens(const ModelFile& file) {
  const auto tokens =
      file.get_metadata().get_or<std::vector<std::string_view>>("tokenizer.ggml.tokens", {});
  return std::ranges::all_of(kInsertionTokens, [&](std::string_view text) {
    return std::ranges::count(tokens, text) > 0;
  });
}

const GoTemplate* find_insertion_template(const std::optional<ChatTemplate>& chat_template) {
  const GoTemplate* go_template = chat_template ? chat_template->get_go_template() : nullptr;
  return go_template != nullptr && go_template->uses_field("suffix") ? go_template : nullptr;
}

// If `is_exact` is false, `token_count` is a lower bound.
[[noreturn]] void throw_prompt_too_long(size_t token_count, bool is_exact,
                                        const ContextBudget& budget) {
  const std::string advice = token_count <= budget.max_context_length
                                 ? fmt::format(", raise num_ctx to at least {},", token_count)
                                 : "";
  fail(ErrorCode::limit_exceeded,
       "the input length exceeds the context length: it has {}{} tokens, and the context holds {}; "
       "shorten it{} or send \"truncate\": true",
       is_exact ? "" : "more than ", token_count, budget.context_length, advice);
}

// Returns the text of the single user message in `chat`, for a model that has no chat template.
const std::string& get_only_user_message(std::span<const ChatMessage> chat) {
  if (chat.size() != 1 || chat.front().role != "user") {
    fail(ErrorCode::unsupported,
         "the model has no chat template, so it takes one prompt, and no system text or history");
  }
  return chat.front().content;
}

size_t count_content_bytes(std::span<const ChatMessage> chat) {
  size_t size_bytes = 0;
  for (const ChatMessage& message : chat) size_bytes += message.content.size();
  return size_bytes;
}

class PromptBuilder {
 public:
  PromptBuilder(const CompletionRequest& request, ModelSettings settings, const ModelInfo& model,
                const ContextBudget& budget)
      : request_(request), tokenizer_(*model.tokenizer), budget_(budget) {
    std::vector<ChatMessage> chat;
    if (!request.raw && request.tokens.empty()) {
      if (!request.system.empty()) settings.system = request.system;
      if (!request.context_tokens.empty()) settings.messages.clear();  // Those contain them.
      chat = build_full_chat(settings, request.messages);
      template_ = request.go_template.empty() ? load_chat_template(settings, model.file, tokenizer_)
                                              : ChatTemplate(GoTemplate(request.go_template));
    }
    if (!request.suffix.empty()) {
      insertion_prompt_ = render_insertion(model.file);
      template_.reset();
    }
    plan_ = plan_chat({std::move(chat), request.chat, request.tool_choice, request.schema,
                       request.requires_thinking},
                      template_ ? &*template_ : nullptr, tokenizer_);
  }

  Prompt build() && {
    Prompt prompt{encode_input()};
    std::vector<Token>& tokens = prompt.tokens;
    const bool has_bos = !tokens.empty() && tokens.front() == tokenizer_.get_special_tokens().bos;
    tokens.insert(tokens.begin() + (has_bos ? 1 : 0), request_.context_tokens.begin(),
                  request_.context_tokens.end());
    if (budget_.allow_truncation) {
      truncate(prompt);
    } else if (tokens.size() > budget_.context_length) {
      throw_prompt_too_long(tokens.size(), /*is_exact=*/true, budget_);
    }
    prompt.plan = std::move(plan_);
    return prompt;
  }

 private:
  std::string render_insertion(const ModelFile& file) const {
    if (request_.messages.size() != 1) {
      fail(ErrorCode::invalid_argument, "suffix needs a prompt that is a text, and not raw");
    }
    const std::string prefix = tokenizer_.escape_control_tokens(request_.messages.front().content);
    const std::string suffix = tokenizer_.escape_control_tokens(request_.suffix);
    if (const GoTemplate* go_template = find_insertion_template(template_)) {
      return go_template->render_insertion(prefix, suffix);
    }
    if (!has_insertion_tokens(file)) {
      fail(ErrorCode::unsupported,
           "the model does not support insert: for a suffix, its template needs .Suffix or its "
           "vocabulary {}",
           kInsertionTokens[0]);
    }
    return fmt::format("{}{}{}{}{}", kInsertionTokens[0], prefix, kInsertionTokens[1], suffix,
                       kInsertionTokens[2]);
  }

  std::vector<Token> encode_input() const {
    if (!request_.tokens.empty()) return request_.tokens;
    if (insertion_prompt_) {
      if (!budget_.allow_truncation) reject_oversized_text(*insertion_prompt_, tokenizer_, budget_);
      return tokenizer_.encode_prompt(*insertion_prompt_, ControlTokens::parsed_unless_escaped);
    }
    if (template_) {
      // The template may omit a part of the messages, so check what it renders.
      if (!budget_.allow_truncation && count_content_bytes(plan_.messages) >= kMinOversizedBytes) {
        reject_oversized_text(template_->render(plan_.messages, plan_.options), tokenizer_,
                              budget_);
      }
      return template_->encode(tokenizer_, plan_.messages, plan_.options);
    }
    const std::string& text = request_.raw ? *request_.raw : get_only_user_message(plan_.messages);
    if (!budget_.allow_truncation) reject_oversized_text(text, tokenizer_, budget_);
    return tokenizer_.encode_prompt(text,
                                    request_.raw ? ControlTokens::parsed : ControlTokens::as_text);
  }

  void truncate(Prompt& prompt) const {
    std::vector<Token>& tokens = prompt.tokens;
    const size_t full_count = tokens.size();
    const size_t context_length = budget_.context_length;
    const size_t target_count =
        context_length -
        std::min(budget_.max_output_tokens.value_or(context_length / 4), context_length / 2);
    if (full_count <= target_count) return;
    if (template_ && request_.context_tokens.empty()) {
      FittedChat fitted =
          fit_chat(*template_, tokenizer_, plan_.messages, target_count, plan_.options);
      prompt.dropped.message_count = plan_.messages.size() - fitted.messages.size();
      tokens = std::move(fitted.prompt);
    }
    // Text that fits is removed only for output tokens that the request asked for.
    if (tokens.size() > (budget_.max_output_tokens ? target_count : context_length)) {
      const size_t keep_count = std::min(budget_.keep_token_count, target_count / 2);
      tokens.erase(tokens.begin() + static_cast<ptrdiff_t>(keep_count),
                   tokens.end() - static_cast<ptrdiff_t>(target_count - keep_count));
    }
    prompt.dropped.token_count = full_count - std::min(full_count, tokens.size());
  }

  const CompletionRequest& request_;
  const Tokenizer& tokenizer_;
  const ContextBudget& budget_;
  ChatPlan plan_;
  std::optional<std::string> insertion_prompt_;
  std::optional<ChatTemplate> template_;
};

}  // namespace

Prompt make_prompt(const CompletionRequest& request, ModelSettings settings, const ModelInfo& model,
                   const ContextBudget& budget) {
  return PromptBuilder(request, std::move(settings), model, budget).build();
}

std::vector<std::string_view> list_capabilities(const ModelSettings& settings,
                                                const ModelFile& file) {
  std::optional<ChatTemplate> chat_template;
  try {
    chat_template =
        load_chat_template(settings, file, NamedTokens{{"bos_token", ""}, {"eos_token", ""}});
  } catch (const Error&) {
    return {};  // A request reports the error, and the model must still be shown.
  }
  const OutputSyntax syntax =
      chat_template ? infer_output_syntax(*chat_template, {}) : OutputSyntax();
  std::vector<std::string_view> names;
  if (syntax.supports_tools()) names.emplace_back("tools");
  if (find_insertion_template(chat_template) != nullptr || has_insertion_tokens(file))
    names.emplace_back("insert");
  if (syntax.supports_thinking()) names.emplace_back("thinking");
  return names;
}

void reject_oversized_text(std::string_view text, const Tokenizer& tokenizer,
                           const ContextBudget& budget) {
  if (text.size() < kMinOversizedBytes) return;
  // The factor is a margin for the tokens at the end of a prefix, which the full text may merge.
  const size_t limit = std::max(budget.context_length, budget.max_context_length);
  for (size_t size = 64 * kKiB; size < text.size() / 2; size *= 2) {
    const size_t token_count = tokenizer.encode(text.substr(0, size), ControlTokens::parsed).size();
    if (token_count > 2 * limit + 1024) {
      throw_prompt_too_long(token_count / 2, /*is_exact=*/false, budget);
    }
  }
}

}  // namespace temper::server
