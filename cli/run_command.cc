#include <fmt/core.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <memory>

#include "cli/activity.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/speculation_flags.h"
#include "cli/terminal.h"
#include "runtime/base/log.h"
#include "runtime/engine/conversation.h"
#include "runtime/engine/engine.h"
#include "runtime/formats/json_writer.h"
#include "runtime/model/model_spec.h"
#include "runtime/store/weights_verification.h"
#include "runtime/text/output/chat_plan.h"
#include "runtime/text/output/output_parser.h"
#include "runtime/text/text_file.h"
#include "runtime/text/unicode.h"

namespace temper::cli {
namespace {

struct RunFlags {
  ModelFlags model;
  SpeculationFlags speculation;
  std::vector<std::string> prompt_words;
  std::optional<std::string> system;
  Request request;
  ModelSettings settings;
  bool raw = false;
  std::string format;
  std::string think;
  ChatRequest chat;  // Without messages. It is derived from `format`, `think` and `no_think`.
  bool no_think = false;
  bool hide_thinking = false;
  bool verbose = false;
  bool json = false;
};

struct Completion {
  bool has_output() const { return !message.content.empty() || !message.thinking.empty(); }

  ChatMessage message{"assistant"};
  Ending ending;
};

void print_timings(const Ending& ending) {
  const auto compute_rate = [](size_t token_count, Seconds duration) {
    return duration.count() > 0 ? static_cast<double>(token_count) / duration.count() : 0;
  };
  fmt::print(
      stderr, "prompt: {} tokens, {} of them cached, {:.1f} tokens/s\n", ending.prompt_token_count,
      ending.reused_token_count,
      compute_rate(ending.prompt_token_count - ending.reused_token_count, ending.prompt_time));
  fmt::print(stderr, "reply: {} tokens, {:.1f} tokens/s\n", ending.tokens.size(),
             compute_rate(ending.tokens.size() - 1, ending.completion_time));
  if (ending.drafted_token_count == 0) return;
  fmt::print(stderr, "speculation: {} of {} draft tokens accepted\n", ending.accepted_token_count,
             ending.drafted_token_count);
}

ModelOptions get_model_options(const RunFlags& flags) {
  ModelOptions options = flags.model.get_options();
  options.logit_row_count = flags.speculation.get_logit_row_count();
  return options;
}

// Returns the model's chat template, or nullopt with --raw. Throws if the model has none.
std::optional<ChatTemplate> load_required_template(const RunFlags& flags, const ModelFile& file,
                                                   const Tokenizer& tokenizer) {
  if (flags.raw) return std::nullopt;
  std::optional<ChatTemplate> chat_template = load_chat_template(flags.settings, file, tokenizer);
  if (!chat_template) {
    fail(ErrorCode::invalid_argument, "{} has no chat template; use --raw to continue a text",
         file.get_name());
  }
  return chat_template;
}

// A loaded model and the chat history so far.
class ChatSession {
 public:
  ChatSession(const RunFlags& flags, const ModelFile& file, const ModelOptions& options,
              WeightsVerification& verification)
      : flags_(flags),
        verification_(verification),
        tokenizer_(load_tokenizer(file)),
        template_(load_required_template(flags, file, *tokenizer_)),
        rig_(flags.model.open_rig()),
        model_(load_model_to_fit(file, rig_, options)),
        draft_model_(flags.speculation.load_draft_model(file, model_, rig_, options)),
        engine_(model_, *tokenizer_, {draft_model_.get()}) {
    clear_history();
  }

  void clear_history() { messages_ = build_full_chat(flags_.settings, {}); }

  // Generates and prints the completion for the user message `text`. If it throws, the history is
  // unchanged.
  void respond_to(const std::string& text, const std::function<bool()>& is_interrupted) {
    ChatRequest request = flags_.chat;
    if (!template_) {
      generate(tokenizer_->encode_prompt(text, ControlTokens::parsed),
               plan_chat(request, nullptr, *tokenizer_), is_interrupted);
      return;
    }
    request.messages = messages_;
    request.messages.push_back({"user", text});
    const ChatPlan plan = plan_chat(std::move(request), &*template_, *tokenizer_);
    const std::vector<ChatMessage>& messages = plan.messages;
    // Reserve a quarter of the context for the completion.
    FittedChat fitted = fit_chat(*template_, *tokenizer_, messages,
                                 model_.get_limits().context_length * 3 / 4, plan.options);
    model_.check_tokens(fitted.prompt);
    if (fitted.messages.size() < messages.size()) {
      log(LogLevel::warning, "dropped the {} oldest messages; a larger --context would keep them",
          messages.size() - fitted.messages.size());
    }
    fitted.messages.push_back(generate(std::move(fitted.prompt), plan, is_interrupted));
    messages_ = std::move(fitted.messages);
  }

 private:
  // Prints content to standard output and thinking to standard error, and adds both to `message`.
  void print_parts(std::span<const OutputPart> parts, ChatMessage& message) const {
    const bool shows_thinking = !flags_.json && !flags_.hide_thinking;
    for (const OutputPart& part : parts) {
      if (part.kind == OutputPart::Kind::thinking) {
        if (shows_thinking) std::fwrite(part.text.data(), 1, part.text.size(), stderr);
      } else if (!flags_.json) {
        if (shows_thinking && message.content.empty() && !message.thinking.empty())
          std::fputs("\n\n", stderr);
        std::fwrite(part.text.data(), 1, part.text.size(), stdout);
      }
      append_part(part, message);
    }
  }

  ChatMessage generate(std::vector<Token> prompt, const ChatPlan& plan,
                       const std::function<bool()>& is_interrupted) {
    Completion completion;
    const std::stop_source cancel;
    Request request = flags_.request;
    request.prompt = prompt;
    request.cancel = cancel.get_token();
    request.constraints = {.grammar = plan.grammar, .visible_tokens = plan.visible_tokens};
    if (!plan.format.schema.empty()) request.stop_strings.clear();  // One could cut the JSON short.
    const std::unique_ptr<OutputParser> parser = OutputParser::create(plan.format);
    request.on_text = [&](std::string_view text) {
      print_parts(parser->push(text), completion.message);
    };
    request.on_end = [&](const Ending& ending) { completion.ending = ending; };
    engine_.start(std::move(request));
    try {
      while (engine_.step()) {
        flush_stdout();  // It may throw, which a callback must not.
        if (is_interrupted()) cancel.request_stop();
        if (completion.has_output()) verification_.poll();
      }
    } catch (...) {
      // The request must end now, because its callbacks refer to `completion`.
      cancel.request_stop();
      while (engine_.step()) {
      }
      throw;
    }
    print_parts(parser->finish(), completion.message);
    verification_.wait();
    print_result(prompt, completion);
    return completion.message;
  }

  void print_result(std::span<const Token> prompt, const Completion& completion) const {
    const Ending& ending = completion.ending;
    if (!flags_.json && (!ending.error || completion.has_output())) fmt::print("\n");
    if (ending.error) throw Error(*ending.error);
    if (flags_.json) {
      JsonObjectText object{{"text", completion.message.content},
                            {"reason", get_name(ending.reason)},
                            {"prompt_tokens", JsonText::make_array(prompt)},
                            {"tokens", JsonText::make_array(ending.tokens)}};
      if (!completion.message.thinking.empty())
        object.add_member("thinking", completion.message.thinking);
      fmt::print("{}\n", object.get_text());
    }
    flush_stdout();
    if (ending.reason == FinishReason::length &&
        ending.tokens.size() != flags_.request.max_tokens) {
      log(LogLevel::warning, "the completion ends here because the context of {} tokens is full",
          model_.get_limits().context_length);
    }
    if (flags_.verbose && !ending.tokens.empty()) print_timings(ending);
  }

  const RunFlags& flags_;
  WeightsVerification& verification_;
  std::unique_ptr<const Tokenizer> tokenizer_;
  std::optional<ChatTemplate> template_;
  Rig rig_;
  Model model_;
  std::unique_ptr<DraftModel> draft_model_;
  Engine engine_;
  std::vector<ChatMessage> messages_;
};

void run_interactive_chat(const RunFlags& flags, const ModelFile& file,
                          WeightsVerification& verification) {
  const Terminal terminal;
  ChatSession session(flags, file, get_model_options(flags), verification);
  fmt::print(stderr, "{}\n",
             R"(/clear clears the chat, /bye exits, and """ encloses multi-line text.)");
  while (const std::optional<std::string> message = terminal.read_message()) {
    if (*message == "/bye") break;
    if (*message == "/clear") {
      session.clear_history();
    } else if (!message->empty()) {
      try {
        session.respond_to(*message, [&] { return terminal.was_interrupted(); });
      } catch (const Error& error) {
        // A message that exceeds the context must not end the chat.
        if (error.code() != ErrorCode::limit_exceeded) throw;
        log(LogLevel::warning, "{}", error.what());
      }
    }
  }
}

// Returns the command-line flag that corresponds to the Modelfile `parameter`.
std::string get_flag_name(const std::string& parameter) {
  if (parameter == "num_predict") return "--max-tokens";
  if (parameter == "num_ctx") return "--context";
  if (parameter == "num_batch") return "--batch";
  if (parameter == "num_gpu") return "--gpu-layers";
  return "--" + unicode::replace_all(parameter, "_", "-");
}

// Applies a stored model's `settings` to `flags`. They override defaults, but not flags given on
// the command line.
void apply_model_settings(ModelSettings settings, const ModelFile& file, const Command& command,
                          RunFlags& flags) {
  std::erase_if(settings.parameters, [&](const auto& parameter) {
    return command.was_given(get_flag_name(parameter.first));
  });
  // As in the server, num_ctx is at most the model's context length.
  if (const auto num_ctx = settings.parameters.find("num_ctx");
      num_ctx != settings.parameters.end()) {
    num_ctx->second =
        std::min(std::get<int64_t>(num_ctx->second), read_model_config(file).context_length);
  }
  apply_parameters(settings.parameters, flags.request);
  flags.model.set_from_parameters(settings.parameters);
  if (flags.system) settings.system = *flags.system;
  flags.settings = std::move(settings);
}

// Returns true if standard input is open and is not a terminal.
bool is_input_redirected() {
  struct stat status{};
  return fstat(STDIN_FILENO, &status) == 0 && isatty(STDIN_FILENO) == 0;
}

// Returns the redirected standard input followed by the PROMPT `words`, separated by spaces as in
// Ollama.
std::string read_prompt(std::vector<std::string> words) {
  if (is_input_redirected()) {
    if (std::string input = read_text("-"); !input.empty())
      words.insert(words.begin(), std::move(input));
  }
  return fmt::format("{}", fmt::join(words, " "));
}

void open_and_run_model(const Command& command, RunFlags& flags,
                        WeightsVerification& verification) {
  const auto [file, settings] = flags.model.open_with_settings(&verification);
  apply_model_settings(settings, file, command, flags);
  if (flags.prompt_words.empty() && isatty(STDIN_FILENO) != 0)
    return run_interactive_chat(flags, file, verification);
  const std::string prompt = read_prompt(flags.prompt_words);
  if (unicode::trim_end(prompt).empty() && !flags.raw) {
    fail(ErrorCode::invalid_argument, "the prompt is empty");
  }
  ModelOptions options = get_model_options(flags);
  options.lazy_packing = true;
  ChatSession(flags, file, options, verification).respond_to(prompt, [] { return false; });
}

ChatRequest make_chat_request(const RunFlags& flags) {
  ChatRequest request{.schema =
                          flags.format == "json" ? std::string(kAnyObjectSchema) : flags.format};
  if (!request.schema.empty() && !unicode::trim_start(request.schema).starts_with('{')) {
    fail(ErrorCode::invalid_argument, "--format is neither json nor a JSON Schema");
  }
  make_output_grammar({.schema = request.schema});  // An error precedes the loading of the model.
  if (flags.no_think && !flags.think.empty()) {
    fail(ErrorCode::invalid_argument, "--think and --no-think exclude each other");
  }
  if (flags.no_think || flags.think == "true" || flags.think == "false") {
    request.options.enable_thinking = flags.think == "true";
  } else if (!flags.think.empty()) {
    set_thinking_level(flags.think, request.options);
  }
  request.requires_thinking = request.options.enable_thinking.value_or(false);
  return request;
}

ExitStatus run_model(const Command& command, RunFlags& flags) {
  if (flags.raw && (flags.system || flags.no_think || !flags.think.empty())) {
    fail(ErrorCode::invalid_argument,
         "--system, --think and --no-think need the template, which --raw skips");
  }
  flags.chat = make_chat_request(flags);
  validate(flags.request.sampling);
  WeightsVerification verification;
  verification.explain_invalid_model([&] { open_and_run_model(command, flags, verification); });
  return ExitStatus::ok;
}

void add_sampling_flags(Command& command, SamplingOptions& sampling) {
  command.add_option("--temperature", sampling.temperature,
                     "Sampling temperature; 0 is greedy decoding");
  command.add_option("--top-k", sampling.top_k, "Keep the K most probable tokens; 0 keeps all");
  command.add_option("--top-p", sampling.top_p,
                     "Keep the most probable tokens up to this cumulative probability");
  command.add_option("--min-p", sampling.min_p,
                     "Drop tokens below this fraction of the highest probability");
  command.add_option("--typical-p", sampling.typical_p,
                     "Cumulative probability for locally typical sampling");
  command.add_option("--repeat-penalty", sampling.repeat_penalty,
                     "Divisor of recent tokens' logits");
  command.add_option("--presence-penalty", sampling.presence_penalty,
                     "Subtracted once from a recent token's logit");
  command.add_option("--frequency-penalty", sampling.frequency_penalty,
                     "Subtracted from a token's logit for each recent occurrence");
  command.add_option("--repeat-last-n", sampling.repeat_last_n,
                     "Number of recent tokens that penalties consider; -1 is all");
  command.add_option("--seed", sampling.seed, "Random seed for sampling");
}

}  // namespace

void add_run_command(Command& root) {
  const auto flags = std::make_shared<RunFlags>();
  Command command =
      root.add_command("run", "Answer a prompt, or chat with a model",
                       "hf.co/HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"");
  flags->model.add_to(command);
  flags->speculation.add_to(command);
  command.add_option("PROMPT", flags->prompt_words,
                     "Follows any redirected standard input. Without either, a chat starts");
  command.add_flag("--raw", flags->raw, "Continue the text, without the chat template");
  command.add_option("--system", flags->system, "The system message");
  command.add_option("--format", flags->format,
                     "Constrain the reply: json, or the text of a JSON Schema");
  command.add_flag("--think", flags->think,
                   "Enable thinking; --think=LEVEL takes false, low, medium or high");
  command.add_flag("--hidethinking", flags->hide_thinking,
                   "Do not print the thinking to standard error");
  command.add_flag("--no-think", flags->no_think, "Disable a reasoning model's thinking");
  command.add_option("-n,--max-tokens", flags->request.max_tokens,
                     "Maximum number of tokens to generate");
  command.add_option("--stop", flags->request.stop_strings, "Stop sequence; may be repeated");
  add_sampling_flags(command, flags->request.sampling);
  command.add_flag("--verbose", flags->verbose,
                   "Print token counts and speeds after each completion");
  command.add_flag("--json", flags->json,
                   "Print each completion as one JSON object, with its token ids");
  command.set_action([command, flags] { return run_model(command, *flags); });
}

}  // namespace temper::cli
