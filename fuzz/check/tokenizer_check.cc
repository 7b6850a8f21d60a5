#include "fuzz/check/tokenizer_check.h"

#include <algorithm>
#include <set>

#include "fuzz/case/vocabulary.h"
#include "fuzz/check/completion_check.h"
#include "fuzz/check/failure.h"
#include "fuzz/check/vocabulary_source.h"
#include "runtime/engine/text_stream.h"

namespace temper::fuzz {
namespace {

// Returns the start of `text` as a JSON string.
std::string quote_text(std::string_view text) { return JsonText(text.substr(0, 60)).get_text(); }

void compare_texts(Check check, std::string_view description, std::string_view actual,
                   std::string_view expected) {
  if (actual == expected) return;
  const auto offset =
      static_cast<size_t>(std::ranges::mismatch(actual, expected).in1 - actual.begin());
  throw Failure(
      check, fmt::format("{} differs from byte {}: expected {}, got {}", description, offset,
                         quote_text(expected.substr(offset)), quote_text(actual.substr(offset))));
}

void compare_tokens(const Tokenizer& tokenizer, std::span<const Token> actual,
                    std::span<const Token> expected) {
  if (std::ranges::equal(actual, expected)) return;
  const auto index =
      static_cast<size_t>(std::ranges::mismatch(actual, expected).in1 - actual.begin());
  const auto describe_token = [&](std::span<const Token> tokens) {
    if (index == tokens.size()) return std::string("the end");
    return fmt::format("{} {}", tokens[index], quote_text(tokenizer.decode_token(tokens[index])));
  };
  throw Failure(Check::token_ids,
                fmt::format("token {} of {}: expected {}, got {}", index, expected.size(),
                            describe_token(expected), describe_token(actual)));
}

// Text that has been escaped must give no special token, however it is parsed.
void check_escaping(const Tokenizer& tokenizer, const reference::TokenizerSpec& spec,
                    std::string_view text) {
  for (const Token token : tokenizer.encode(tokenizer.escape_control_tokens(text),
                                            ControlTokens::parsed_unless_escaped)) {
    const int64_t index = token - std::ssize(spec.tokens);
    if (index < 0 || !spec.added_tokens.at(index).is_special) continue;
    throw Failure(Check::token_ids, fmt::format("escaped text gave the special token {}", token));
  }
}

// Where no step changes the text, any bytes must survive encoding and decoding.
void check_round_trip(const Tokenizer& tokenizer, const reference::TokenizerSpec& spec,
                      std::string bytes, Random& random) {
  const auto strips = [](const reference::AddedTokenSettings& added) {
    return added.strips_left || added.strips_right;
  };
  if (spec.family == reference::TokenizerFamily::word_piece || spec.adds_prefix_space ||
      spec.normalization != reference::Normalization::none ||
      std::ranges::any_of(spec.added_tokens, strips)) {
    return;
  }
  for (char& byte : bytes) {
    if (random.next_bool(0.1)) byte = static_cast<char>(random.next());
  }
  // SentencePiece decodes its mark as a space.
  for (size_t offset = 0;
       (offset = bytes.find(reference::kWordStartMark, offset)) != std::string::npos;) {
    bytes[offset] = ' ';
  }
  compare_texts(Check::token_text, "the round trip of invalid UTF-8",
                tokenizer.decode(tokenizer.encode(bytes, ControlTokens::parsed)), bytes);
}

// Returns parts of `text` up to the limits of TextStream. Most differ from it in their last byte.
std::vector<std::string> draw_stop_strings(const std::string& text, Random& random) {
  std::vector<std::string> stops(
      1 + random.next_below(random.next_bool(0.9) ? 4 : TextStream::kMaxStopCount));
  const size_t matching_index = random.next_below(stops.size() + 1);
  for (size_t index = 0; index < stops.size(); ++index) {
    const size_t length = 1 + random.next_below(TextStream::kMaxStopBytes >> random.next_below(9));
    stops[index] = text.substr(random.next_below(text.size()), length);
    if (index != matching_index) stops[index].back() = '\x02';
  }
  return stops;
}

// The stream must end at the first token that completes a stop string.
void check_streaming(std::span<const std::string> pieces, Random& random) {
  std::string text;
  std::vector<size_t> piece_ends;
  for (const std::string& piece : pieces) piece_ends.push_back((text += piece).size());
  if (text.empty()) return;
  const std::vector<std::string> stops = draw_stop_strings(text, random);
  // The index of that token, and the offset of the stop string.
  std::pair<ptrdiff_t, size_t> first_stop{std::ssize(pieces), text.size()};
  for (const std::string& stop : stops) {
    const size_t offset = text.find(stop);
    if (offset == std::string::npos) continue;
    first_stop = std::min(
        first_stop,
        {std::ranges::lower_bound(piece_ends, offset + stop.size()) - piece_ends.begin(), offset});
  }
  TextStream stream(stops);
  std::string streamed;
  for (const std::string& piece : pieces) {
    if (!stream.has_stopped()) streamed += stream.push(piece);
  }
  compare_texts(Check::completion_text, "the streamed text", streamed + stream.finish(),
                replace_invalid_utf8(std::string_view(text).substr(0, first_stop.second)));
}

}  // namespace

void check_tokenizer(const TokenizerCase& tokenizer_case, uint64_t seed, Result& result) {
  constexpr size_t kMaxStreamedTokenCount = 1024;
  const reference::TokenizerSpec spec = generate_vocabulary(tokenizer_case, seed);
  const reference::Tokenizer reference_tokenizer(spec);
  const std::unique_ptr<const Tokenizer> tokenizer =
      load_runtime_tokenizer(spec, tokenizer_case.source);
  const std::string& text = tokenizer_case.text;
  Random random(seed, "tokenizer check");

  const bool is_parsed = random.next_bool(0.7);
  const std::vector<Token> expected = reference_tokenizer.encode(text, is_parsed);
  compare_tokens(
      *tokenizer,
      tokenizer->encode(text, is_parsed ? ControlTokens::parsed : ControlTokens::as_text),
      expected);
  for (const Token token : std::set(expected.begin(), expected.end())) {
    compare_texts(Check::token_text, "the text of a token", tokenizer->decode_token(token),
                  reference_tokenizer.decode_token(token));
  }
  if (!spec.added_tokens.empty()) check_escaping(*tokenizer, spec, text);
  check_round_trip(*tokenizer, spec, text, random);
  std::vector<std::string> pieces(std::min(expected.size(), kMaxStreamedTokenCount));
  for (size_t index = 0; index < pieces.size(); ++index) {
    pieces[index] = tokenizer->decode_token(expected[index]);
  }
  check_streaming(pieces, random);
  // The end of the tokens is checked too.
  result.checked_value_count += expected.size() + 1;
}

}  // namespace temper::fuzz
