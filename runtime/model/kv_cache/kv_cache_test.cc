#include "runtime/model/kv_cache/kv_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "runtime/model/model_testing.h"

namespace temper {
namespace {

void append(KvCache& cache, size_t sequence, std::span<const Token> tokens) {
  cache.reserve_pages(sequence, tokens.size());
  cache.commit(sequence, tokens);
}

KvCache make_windowed_cache(int64_t window, const CacheLimits& limits) {
  return {limits, std::vector<AttentionKind>{{}, {.window = window}}};
}

TEST(KvCache, AWindowedLayerStoresOnlyItsWindow) {
  const CacheLimits limits{
      .sequence_count = 4, .context_length = 131072, .batch_size = 512, .page_size = 32};
  EXPECT_EQ(limits.get_page_count(0) * 32, 4 * 131072);
  EXPECT_LE(limits.get_page_count(1024) * 32, 4 * (1024 + 3 * 32) + 512);
}

TEST(KvCache, ARewindBeyondTheWindowClearsTheSequence) {
  KvCache cache = make_windowed_cache(512, {1, 4096, 100, 32});
  for (int chunk = 0; chunk < 15; ++chunk) append(cache, 0, make_random_tokens(100));
  EXPECT_EQ(cache.rewind(0, 1480), 1480);
  EXPECT_EQ(cache.rewind(0, 400), 0);
  EXPECT_EQ(cache.get_length(0), 0);
}

TEST(KvCache, SharesFullPagesAndNeverRewindsIntoOne) {
  KvCache cache({2, 64, 64, 8}, std::vector<AttentionKind>(1));
  const std::vector<Token> text = make_random_tokens(30);
  append(cache, 0, text);
  const size_t free_page_count = cache.get_pool(0).get_free_page_count();
  EXPECT_EQ(cache.reuse_prefix(1, text), 24);
  EXPECT_EQ(cache.get_pool(0).get_free_page_count(), free_page_count);
  EXPECT_EQ(cache.rewind(0, 27), 27);
  EXPECT_EQ(cache.rewind(0, 20), 16);
  EXPECT_EQ(cache.rewind(1, 20), 20);
}

// Models device memory: each slot records the full token prefix that produced its key.
class ShadowedCache {
 public:
  ShadowedCache(const CacheLimits& limits, int64_t window)
      : cache(make_windowed_cache(window, limits)) {}

  void run_pass(const std::map<size_t, std::span<const Token>>& chunks, bool should_fail) {
    for (const auto& [sequence, tokens] : chunks) {
      cache.reserve_pages(sequence, tokens.size());
      visit(sequence, tokens,
            [](std::vector<Token>& slot, std::span<const Token> text, bool is_new) {
              if (is_new) slot.assign(text.begin(), text.end());
            });
    }
    for (const auto& [sequence, tokens] : chunks) {
      visit(sequence, tokens, [](std::vector<Token>& slot, std::span<const Token> text, bool) {
        EXPECT_TRUE(std::ranges::equal(slot, text)) << "at position " << text.size() - 1;
      });
    }
    for (const auto& [sequence, tokens] : chunks) {
      cache.commit(sequence, tokens.first(should_fail ? 0 : tokens.size()));
    }
  }

  KvCache cache;

 private:
  // Calls `visitor` for every position that the new `tokens` attend to.
  void visit(size_t sequence, std::span<const Token> tokens, const auto& visitor) {
    std::vector<Token> text(cache.get_tokens(sequence).begin(), cache.get_tokens(sequence).end());
    const int64_t first_new = std::ssize(text);
    text.insert(text.end(), tokens.begin(), tokens.end());
    for (size_t kind = 0; kind < 2; ++kind) {
      const PagePool& pool = cache.get_pool(kind);
      for (int64_t position = pool.get_first_attended(first_new); position < std::ssize(text);
           ++position) {
        visitor(slots_[{kind, pool.get_slot(sequence, position)}],
                std::span(text).first(position + 1), position >= first_new);
      }
    }
  }

  std::map<std::pair<size_t, int32_t>, std::vector<Token>> slots_;
};

void run_random_interleaving(uint64_t seed) {
  Random random(seed);
  const CacheLimits limits{random.next_in_range(1, 4), 48, random.next_in_range(1, 16),
                           random.next_in_range(1, 6)};
  const int64_t window = random.next_in_range(1, 12);
  ShadowedCache shadowed(limits, window);
  KvCache& cache = shadowed.cache;
  const std::vector<Token> texts[] = {make_random_tokens(48, 1), make_random_tokens(48, 2)};
  for (int round = 0; round < 150 && !testing::Test::HasFailure(); ++round) {
    std::map<size_t, std::span<const Token>> chunks;
    size_t remaining_capacity = limits.batch_size;
    for (int64_t sequence = 0; sequence < limits.sequence_count; ++sequence) {
      const std::span<const Token> text = texts[random.next_below(2)];
      if (random.next_bool(0.1)) cache.rewind(sequence, random.next_below(48));
      if (random.next_bool(0.1))
        cache.reuse_prefix(sequence, cache.get_tokens(random.next_below(limits.sequence_count)));
      const size_t length = cache.get_length(sequence);
      const size_t count = std::min(
          {random.next_below(2 * remaining_capacity + 1), remaining_capacity, 48 - length});
      if (count > 0 && random.next_bool(0.7)) chunks[sequence] = text.subspan(length, count);
      remaining_capacity -= chunks.contains(sequence) ? count : 0;
    }
    shadowed.run_pass(chunks, random.next_bool(0.1));
  }
  for (int64_t sequence = 0; sequence < limits.sequence_count; ++sequence) cache.clear(sequence);
  EXPECT_EQ(cache.get_pool(0).get_free_page_count(), limits.get_page_count(0));
  EXPECT_EQ(cache.get_pool(1).get_free_page_count(), limits.get_page_count(window));
}

TEST(KvCache, AnyInterleavingGetsPagesAndReadsItsOwnKeys) {
  for (uint64_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    run_random_interleaving(seed);
  }
}

}  // namespace
}  // namespace temper
