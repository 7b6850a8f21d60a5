#include <fmt/core.h>

#include <array>
#include <charconv>

#include "cli/commands.h"
#include "runtime/base/error.h"
#include "runtime/formats/json.h"
#include "runtime/formats/json_writer.h"
#include "runtime/formats/printable.h"
#include "runtime/store/locate.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/pre_tokenizer_names.h"
#include "runtime/text/text_file.h"
#include "runtime/text/tokenizer.h"
#include "runtime/text/unicode.h"

namespace temper::cli {
namespace {

// Prints `tokens` in decimal, joined by `separator`. fmt::join() would take as long as the
// tokenization itself.
void print_token_ids(std::span<const Token> tokens, char separator) {
  constexpr ptrdiff_t kMaxIdLength = 12;
  std::array<char, 16'384> buffer;
  char* end = buffer.data();
  const auto flush_buffer = [&] { fmt::print("{}", std::string_view(buffer.data(), end)); };
  for (const Token& token : tokens) {
    if (&token != tokens.data()) *end++ = separator;
    end = std::to_chars(end, end + kMaxIdLength - 1, token).ptr;
    if (buffer.data() + buffer.size() - end >= kMaxIdLength) continue;
    flush_buffer();
    end = buffer.data();
  }
  flush_buffer();
}

struct TokenizeFlags {
  std::string model;
  std::string pre_tokenizer;
  bool special = false;
  bool prompt = false;
  bool chat = false;
  bool decode = false;
  bool json = false;
};

// Returns the messages in `text`, a JSON list of objects with "role" and "content".
std::vector<ChatMessage> parse_messages(std::string_view text) {
  const JsonDocument document(text, "standard input");
  std::vector<ChatMessage> messages;
  for (const Json message : document.get_root()) {
    messages.push_back(
        {std::string(message["role"].get_string()), std::string(message["content"].get_string())});
  }
  return messages;
}

// Returns the ids in `text`, which are separated by whitespace and must be below `token_count`.
std::vector<Token> parse_token_ids(std::string_view text, int64_t token_count) {
  std::vector<Token> tokens;
  while (!(text = unicode::trim_start(text)).empty()) {
    const std::string_view word = text.substr(0, text.find_first_of(" \t\r\n"));
    Token id = -1;
    if (std::from_chars(word.begin(), word.end(), id).ptr != word.end() || id < 0 ||
        id >= token_count) {
      fail(ErrorCode::invalid_argument, "'{}' is not a token id from 0 to {}", make_printable(word),
           token_count - 1);
    }
    tokens.push_back(id);
    text.remove_prefix(word.size());
  }
  return tokens;
}

std::vector<Token> encode_input(const TokenizeFlags& flags, const ModelFile& file,
                                const Tokenizer& tokenizer, std::string_view input) {
  if (flags.chat) {
    const std::optional<ChatTemplate> chat_template = load_chat_template(file, tokenizer);
    if (!chat_template) {
      fail(ErrorCode::invalid_argument, "{}: the model's files have no chat template", flags.model);
    }
    return chat_template->encode(tokenizer, parse_messages(input));
  }
  const ControlTokens control = flags.special ? ControlTokens::parsed : ControlTokens::as_text;
  return flags.prompt ? tokenizer.encode_prompt(input, control) : tokenizer.encode(input, control);
}

ExitStatus run_tokenize(const TokenizeFlags& flags) {
  if (int{flags.special || flags.prompt} + int{flags.chat} + int{flags.decode} > 1) {
    fail(ErrorCode::invalid_argument,
         "--chat and --decode cannot be combined with each other, --special or --prompt");
  }
  ModelFile file = open_model_metadata(locate_model(flags.model));
  set_pre_tokenizer(file, flags.pre_tokenizer);
  const auto tokenizer = load_tokenizer(file);
  const std::string input = read_standard_input(kMaxTextFileBytes);
  if (flags.decode) {
    const std::string text = tokenizer->decode(parse_token_ids(input, tokenizer->size()));
    fmt::print("{}", flags.json ? JsonObjectText{{"text", text}}.get_text() + "\n" : text);
    return ExitStatus::ok;
  }
  const std::vector<Token> tokens = encode_input(flags, file, *tokenizer, input);
  if (flags.json) fmt::print("{{\"tokens\":[");
  print_token_ids(tokens, flags.json ? ',' : ' ');
  fmt::print("{}\n", flags.json ? "]}" : "");
  return ExitStatus::ok;
}

}  // namespace

void add_tokenize_command(Command& root) {
  const auto flags = std::make_shared<TokenizeFlags>();
  Command command = root.add_command("tokenize", "Print the token ids of standard input",
                                     "model.gguf < book.txt");
  command.add_option("MODEL", flags->model,
                     "A stored model, a GGUF file, a Hugging Face directory or hf.co/OWNER/NAME",
                     Command::Presence::required);
  command.add_option("--pre-tokenizer", flags->pre_tokenizer, kPreTokenizerHelp);
  command.add_flag("--special", flags->special,
                   "Parse control tokens, such as <|im_end|>, in the text");
  command.add_flag("--prompt", flags->prompt, "Add BOS and EOS if the model requires them");
  command.add_flag("--chat", flags->chat,
                   "Read a JSON list of messages, and apply the model's Jinja template");
  command.add_flag("--decode", flags->decode, "Read token ids, and print their text");
  command.add_flag("--json", flags->json, R"(Print {"tokens": [...]}, or {"text": ...})");
  command.set_action([flags] { return run_tokenize(*flags); });
}

}  // namespace temper::cli
