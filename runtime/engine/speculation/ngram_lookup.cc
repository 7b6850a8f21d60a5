#include "runtime/engine/speculation/ngram_lookup.h"

#include <algorithm>
#include <array>

namespace temper {
namespace {

constexpr size_t kMaxMatchLength = 24;
constexpr size_t kLongMatchLength = 4;
// A match this soon after the last copied text probably resumes the copy.
constexpr size_t kMaxResumeDistance = 16;

// Matches of at least `min_length` tokens, and their usual acceptance rate.
struct LengthClass {
  size_t min_length;
  float rate;
};
constexpr std::array<LengthClass, 8> kLengthClasses{{{1, 0.18F},
                                                     {2, 0.38F},
                                                     {3, 0.52F},
                                                     {4, 0.62F},
                                                     {5, 0.72F},
                                                     {7, 0.8F},
                                                     {11, 0.87F},
                                                     {20, 0.93F}}};

enum class MatchKind : uint8_t {
  ambiguous,  // Equally long matches continue differently.
  unique,
  resumed,
};
static_assert(kNgramClassCount == 3 * kLengthClasses.size());

struct Match {
  size_t end = 0;  // The index of the token that follows it.
  size_t length = 0;
  MatchKind kind = MatchKind::unique;
};

// Returns how many tokens before index `end` equal the last ones of `tokens`.
size_t get_match_length(std::span<const Token> tokens, size_t end) {
  const size_t max_length = std::min(end, kMaxMatchLength);
  size_t length = 0;
  while (length < max_length && tokens[end - 1 - length] == tokens[tokens.size() - 1 - length])
    ++length;
  return length;
}

Match find_longest_match(std::span<const Token> tokens, size_t copy_position) {
  Match best;
  for (size_t end = tokens.size() - 1; end > 0; --end) {
    if (tokens[end - 1] != tokens.back()) continue;
    const size_t length = get_match_length(tokens, end);
    if (length < best.length) continue;
    const bool is_resumed =
        copy_position > 0 && end > copy_position && end - copy_position <= kMaxResumeDistance;
    if (is_resumed || length > best.length) {
      best = {end, length, is_resumed ? MatchKind::resumed : MatchKind::unique};
    } else if (best.kind == MatchKind::unique && tokens[end] != tokens[best.end]) {
      best.kind = MatchKind::ambiguous;
    }
    // Bounds the work on highly repetitive text.
    if (length == kMaxMatchLength && end <= copy_position) break;
  }
  return best;
}

DraftToken make_draft_token(Token token, size_t match_length, MatchKind kind) {
  const auto index = static_cast<size_t>(
      std::ranges::upper_bound(kLengthClasses, match_length, {}, &LengthClass::min_length) -
      kLengthClasses.begin() - 1);
  float rate = kLengthClasses[index].rate;
  if (kind == MatchKind::ambiguous) rate *= 0.7F;
  if (kind == MatchKind::resumed) rate += (1 - rate) * 0.25F;
  return {token, static_cast<uint8_t>(3 * index + static_cast<size_t>(kind)), rate};
}

}  // namespace

Draft NgramLookup::find_continuation(std::span<const Token> tokens) {
  Draft draft;
  if (tokens.empty()) return draft;
  const Match match = find_longest_match(tokens, copy_position_);
  if (match.length == 0) return draft;
  if (match.length >= kLongMatchLength) copy_position_ = match.end;
  // A match near the end continues into the draft itself, and so repeats with this period.
  const size_t period = tokens.size() - match.end;
  for (size_t index = 0; index < kMaxDraftLength; ++index) {
    // Once the first token is accepted, the other matches no longer compete.
    const bool is_resolved = index > 0 && match.kind == MatchKind::ambiguous;
    draft.push_back(make_draft_token(tokens[match.end + index % period], match.length + index,
                                     is_resolved ? MatchKind::unique : match.kind));
  }
  return draft;
}

}  // namespace temper
