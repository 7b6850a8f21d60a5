#include "runtime/engine/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/formats/printable.h"

// XGrammar's logging hooks, which ci/xgrammar enables. By default it prints warnings to standard
// error, such as one for a token that is_allowed() only tested.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& file, int line, const std::string& message);
void LogMessageImpl(const std::string& file, int line, int level, const std::string& message);

void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw std::runtime_error(message);
}
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

}  // namespace xgrammar

namespace temper {
namespace {

constexpr size_t kWordBits = 32;
constexpr int64_t kMaxCacheBytes = 128 * kMiB;
// A mask that allows fewer tokens than this is fast even within a character budget.
constexpr int64_t kSmallMaskTokenCount = 512;

// Runs `work`, and converts an exception of XGrammar to an Error with `code`.
template <class Work>
auto translate_errors(ErrorCode code, const Work& work) {
  try {
    return work();
  } catch (const std::runtime_error& error) {
    fail(code, "the grammar failed: {}", make_printable(error.what()));
  }
}

xgrammar::TokenizerInfo make_tokenizer_info(const Tokenizer& tokenizer, size_t logit_count) {
  std::vector<std::string> texts(logit_count);
  for (Token token = 0; token < std::ssize(texts); ++token) {
    texts[token] = tokenizer.decode_token(token);
  }
  return {texts, xgrammar::VocabType::RAW, static_cast<int>(logit_count),
          tokenizer.get_special_tokens().stop_tokens};
}

}  // namespace

struct GrammarMatcher::State {
  xgrammar::GrammarMatcher matcher;
  std::vector<Token> hidden_tokens;  // Sorted. Tokens that add nothing to the text.
  std::vector<uint32_t> mask;        // A set bit allows a token.
  bool is_in_budget = false;         // Whether the next character counts against a `max_chars`.
  bool has_small_mask = false;       // Whether the last mask within that budget was small.

  void update_budget() {
    // XGrammar has no other accessor for this. Only the speed depends on it.
    is_in_budget = matcher._DebugPrintInternalState().find("char_budget") != std::string::npos;
    has_small_mask &= is_in_budget;
  }
};

GrammarMatcher::GrammarMatcher(std::unique_ptr<State> state) : state_(std::move(state)) {}
GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::apply_mask(std::span<float> logits) {
  std::vector<uint32_t>& mask = state_->mask;
  int64_t word_count = std::ssize(mask);
  DLTensor tensor{.data = mask.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &word_count};
  translate_errors(ErrorCode::limit_exceeded,
                   [&] { return state_->matcher.FillNextTokenBitmask(&tensor); });
  state_->has_small_mask = state_->is_in_budget &&
                           std::transform_reduce(mask.begin(), mask.end(), int64_t{0}, std::plus(),
                                                 std::popcount<uint32_t>) < kSmallMaskTokenCount;

  constexpr float kExcluded = -std::numeric_limits<float>::infinity();
  for (size_t first = 0; first < logits.size(); first += kWordBits) {
    const auto block = logits.subspan(first, std::min(kWordBits, logits.size() - first));
    uint32_t excluded = ~mask[first / kWordBits];
    if (excluded == UINT32_MAX) {
      std::ranges::fill(block, kExcluded);
      continue;
    }
    for (; std::countr_zero(excluded) < std::ssize(block); excluded &= excluded - 1) {
      block[std::countr_zero(excluded)] = kExcluded;
    }
  }
  for (const Token token : state_->hidden_tokens) logits[token] = kExcluded;
}

bool GrammarMatcher::is_allowed(Token token) {
  if (std::ranges::binary_search(state_->hidden_tokens, token)) return false;
  return translate_errors(ErrorCode::limit_exceeded, [&] {
    if (!state_->matcher.AcceptToken(token)) return false;
    state_->matcher.Rollback();
    return true;
  });
}

// Near the end of a character budget, XGrammar cannot use a cached mask. It parses every token that
// is longer than the remainder, which takes milliseconds.
bool GrammarMatcher::is_mask_slow() const {
  return state_->is_in_budget && !state_->has_small_mask;
}

void GrammarMatcher::accept_token(Token token) {
  if (!translate_errors(ErrorCode::limit_exceeded,
                        [&] { return state_->matcher.AcceptToken(token); })) {
    fail(ErrorCode::internal, "the grammar rejected token {}, which it had allowed", token);
  }
  state_->update_budget();
}

bool GrammarMatcher::is_complete() const { return state_->matcher.IsCompleted(); }

struct GrammarCompiler::State {
  xgrammar::GrammarCompiler compiler;
  size_t logit_count;
  std::vector<Token> hidden_tokens = {};  // Control tokens and empty ones, but no stop token.
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, size_t logit_count)
    // With dynamic compilation, only the states that a completion reaches get a mask.
    : state_(std::make_unique<State>(State{
          xgrammar::GrammarCompiler(make_tokenizer_info(tokenizer, logit_count), /*max_threads=*/1,
                                    /*cache_enabled=*/true, kMaxCacheBytes,
                                    /*enable_dynamic_compilation=*/true),
          logit_count})) {
  for (Token token = 0; token < static_cast<Token>(logit_count); ++token) {
    const bool is_hidden =
        tokenizer.is_control_token(token) || tokenizer.decode_token(token).empty();
    if (is_hidden && !tokenizer.is_stop_token(token)) state_->hidden_tokens.push_back(token);
  }
}

GrammarCompiler::~GrammarCompiler() = default;

std::unique_ptr<GrammarMatcher> GrammarCompiler::make_matcher(
    const std::string& grammar, std::span<const Token> visible_tokens) {
  auto state = std::make_unique<GrammarMatcher::State>(GrammarMatcher::State{
      translate_errors(
          ErrorCode::invalid_argument,
          [&] { return xgrammar::GrammarMatcher(state_->compiler.CompileGrammar(grammar)); }),
      state_->hidden_tokens,
      std::vector<uint32_t>((state_->logit_count + kWordBits - 1) / kWordBits)});
  for (const Token token : visible_tokens) std::erase(state->hidden_tokens, token);
  state->update_budget();
  return std::unique_ptr<GrammarMatcher>(new GrammarMatcher(std::move(state)));
}

}  // namespace temper
