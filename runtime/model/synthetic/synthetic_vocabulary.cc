#include "runtime/model/synthetic/synthetic_vocabulary.h"

#include <fmt/core.h>

#include <string>
#include <vector>

namespace temper {
namespace {

// The values of tokenizer.ggml.token_type.
enum TokenKind : int32_t { kNormal = 1, kUnknown = 2, kControl = 3, kByte = 6 };

constexpr std::string_view kWordStart = "\u2581";
constexpr std::string_view kChatTemplate =
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";

// Returns `number` in bijective base 26: 1 is "a", 26 is "z" and 27 is "aa". Each word is a merge
// of two earlier ones.
std::string make_word(size_t number) {
  std::string word;
  for (; number > 0; number = (number - 1) / 26) {
    word.insert(word.begin(), static_cast<char>('a' + (number - 1) % 26));
  }
  return word;
}

}  // namespace

void add_synthetic_vocabulary(Metadata& metadata, int64_t size) {
  std::vector<std::string> tokens = {"<unk>", "<s>", "</s>"};
  std::vector<int32_t> kinds = {kUnknown, kControl, kControl};
  for (int byte = 0; byte < 256; ++byte) tokens.push_back(fmt::format("<0x{:02X}>", byte));
  kinds.resize(tokens.size(), kByte);
  std::vector<float> scores(tokens.size());

  tokens.emplace_back(kWordStart);
  for (char letter = '!'; letter <= '~'; ++letter) {
    if (letter < 'a' || letter > 'z') tokens.emplace_back(1, letter);
  }
  for (size_t number = 1; std::ssize(tokens) < size; ++number) {
    tokens.push_back(make_word(number));
    tokens.push_back(std::string(kWordStart) + tokens.back());
  }
  tokens.resize(size);
  kinds.resize(size, kNormal);
  while (scores.size() < tokens.size()) scores.push_back(scores.back() - 1);

  metadata.set("tokenizer.ggml.model", std::string("llama"));
  metadata.set("tokenizer.ggml.tokens", tokens);
  metadata.set("tokenizer.ggml.token_type", kinds);
  metadata.set("tokenizer.ggml.scores", scores);
  metadata.set("tokenizer.ggml.unknown_token_id", uint32_t{0});
  metadata.set("tokenizer.ggml.bos_token_id", uint32_t{1});
  metadata.set("tokenizer.ggml.eos_token_id", uint32_t{2});
  metadata.set("tokenizer.ggml.add_bos_token", true);
  metadata.set("tokenizer.ggml.add_eos_token", false);
  metadata.set("tokenizer.chat_template", std::string(kChatTemplate));
}

}  // namespace temper
