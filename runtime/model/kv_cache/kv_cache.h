// Bookkeeping of the paged KV cache: the tokens and pages of each sequence. The keys and values are
// persistent tensors on the layers' devices. Token positions are derived from this state, not
// passed by callers.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/model/config.h"
#include "runtime/model/kv_cache/page_pool.h"
#include "runtime/text/tokenizer.h"

namespace temper {

// A `sequence` is an index below CacheLimits::sequence_count; any other throws `invalid_argument`.
class KvCache {
 public:
  KvCache(const CacheLimits& limits, std::span<const AttentionKind> kinds);

  std::span<const Token> get_tokens(size_t sequence) const;
  size_t get_length(size_t sequence) const { return get_tokens(sequence).size(); }
  // Returns the length of the common prefix of `sequence` and `tokens`.
  size_t get_common_prefix_length(size_t sequence, std::span<const Token> tokens) const;

  void clear(size_t sequence) { rewind(sequence, 0); }

  // rewind() and reuse_prefix() return the sequence's new length. The caller recomputes the rest.

  // Truncates `sequence` to at most `length` tokens: fewer if the last page is shared, and 0 if a
  // sliding window has dropped the required positions.
  size_t rewind(size_t sequence, size_t length);
  // Sets `sequence` to the longest prefix of `tokens` that any sequence has cached. Full pages of
  // another sequence are shared, not copied.
  size_t reuse_prefix(size_t sequence, std::span<const Token> tokens);

  const PagePool& get_pool(size_t kind) const { return pools_[kind]; }

  // For Model only. Before a pass that is within the limits, it reserves pages for `token_count`
  // more tokens. Afterwards it commits the tokens, or an empty span if the pass failed.
  void reserve_pages(size_t sequence, size_t token_count) noexcept;
  void commit(size_t sequence, std::span<const Token> tokens) noexcept;

 private:
  bool can_continue_at(size_t sequence, size_t position) const;
  size_t compute_rewound_length(size_t sequence, size_t length) const;

  size_t page_size_;
  std::vector<PagePool> pools_;
  std::vector<std::vector<Token>> tokens_;
};

}  // namespace temper
