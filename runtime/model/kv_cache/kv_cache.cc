#include "runtime/model/kv_cache/kv_cache.h"

#include <algorithm>

#include "runtime/base/error.h"

namespace temper {

KvCache::KvCache(const CacheLimits& limits, std::span<const AttentionKind> kinds)
    : page_size_(limits.page_size), tokens_(limits.sequence_count) {
  for (const AttentionKind& kind : kinds) pools_.emplace_back(limits, kind.window);
  // Reserved so that no allocation can fail between updating the pools and updating `tokens_`.
  for (std::vector<Token>& tokens : tokens_) tokens.reserve(limits.context_length);
}

std::span<const Token> KvCache::get_tokens(size_t sequence) const {
  if (sequence >= tokens_.size()) {
    fail(ErrorCode::invalid_argument, "there is no sequence {}: the model was loaded with {}",
         sequence, tokens_.size());
  }
  return tokens_[sequence];
}

size_t KvCache::get_common_prefix_length(size_t sequence, std::span<const Token> tokens) const {
  return std::ranges::mismatch(tokens, this->get_tokens(sequence)).in1 - tokens.begin();
}

size_t KvCache::rewind(size_t sequence, size_t length) {
  length = compute_rewound_length(sequence, std::min(length, this->get_length(sequence)));
  for (PagePool& pool : pools_) pool.truncate(sequence, static_cast<int64_t>(length));
  tokens_[sequence].resize(length);
  return length;
}

size_t KvCache::reuse_prefix(size_t sequence, std::span<const Token> tokens) {
  size_t source = sequence;
  size_t best_length = compute_rewound_length(sequence, get_common_prefix_length(sequence, tokens));
  for (size_t other = 0; other < tokens_.size(); ++other) {
    const size_t full_page_length =
        get_common_prefix_length(other, tokens) / page_size_ * page_size_;
    if (full_page_length > best_length && can_continue_at(other, full_page_length)) {
      source = other;
      best_length = full_page_length;
    }
  }
  if (source == sequence) return rewind(sequence, best_length);
  for (PagePool& pool : pools_) pool.share(sequence, source, static_cast<int64_t>(best_length));
  tokens_[sequence].assign(tokens_[source].data(), tokens_[source].data() + best_length);
  return best_length;
}

void KvCache::reserve_pages(size_t sequence, size_t token_count) noexcept {
  const auto length = static_cast<int64_t>(tokens_[sequence].size() + token_count);
  for (PagePool& pool : pools_) pool.grow(sequence, length);
}

void KvCache::commit(size_t sequence, std::span<const Token> tokens) noexcept {
  std::vector<Token>& cached = tokens_[sequence];
  cached.insert(cached.end(), tokens.begin(), tokens.end());
  for (PagePool& pool : pools_) {
    pool.truncate(sequence, std::ssize(cached));
    pool.slide(sequence, std::ssize(cached));
  }
}

bool KvCache::can_continue_at(size_t sequence, size_t position) const {
  return std::ranges::all_of(pools_, [&](const PagePool& pool) {
    return pool.can_continue_at(sequence, static_cast<int64_t>(position));
  });
}

size_t KvCache::compute_rewound_length(size_t sequence, size_t length) const {
  // The next token would be written into the page that contains position `length`.
  const bool is_shared = std::ranges::any_of(pools_, [&](const PagePool& pool) {
    return pool.is_shared(sequence, static_cast<int64_t>(length));
  });
  if (is_shared) length -= length % page_size_;
  return can_continue_at(sequence, length) ? length : 0;
}

}  // namespace temper
