// Tests what cannot be triggered through an Engine: cancelling a pass at any node, and rewinding
// any sequence at any step. runtime/engine/serving_test.cc runs the same model and devices with far
// more sequences.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "reference/models/forward.h"
#include "runtime/base/error_testing.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

constexpr size_t kSequenceCount = 12;
constexpr size_t kLength = 24;  // Three sliding windows.
constexpr size_t kBatchSize = 32;
// This deep, narrow model amplifies the rounding of an f16 cache beyond 0.01, which could hide a
// stale key. An f32 cache permits a tight tolerance.
constexpr double kTolerance = 1e-3;

struct Text {
  std::vector<Token> tokens;
  std::vector<double> logits;
};

// Returns texts that each share a prefix with an earlier one.
std::vector<Text> make_related_texts(const ModelFile& file, Random& random) {
  std::vector<Text> texts;
  while (texts.size() < 4) {
    std::vector<Token> tokens = make_random_tokens(kLength, random.next());
    if (!texts.empty()) {
      std::copy_n(texts[random.next_below(texts.size())].tokens.begin(), random.next_below(kLength),
                  tokens.begin());
    }
    texts.push_back({tokens, reference::run_forward_pass(file, tokens)});
  }
  return texts;
}

class RandomWorkload {
 public:
  RandomWorkload(const ModelFile& file, const Rig& rig)
      : model(file, rig.devices(),
              {.context_length = kLength,
               .sequence_count = kSequenceCount,
               .batch_size = kBatchSize,
               .cache_type = ElementType::f32,
               .page_size = 2}),
        texts_(make_related_texts(file, random_)) {}

  void step() {
    std::vector<Chunk> chunks;
    size_t remaining_capacity = kBatchSize;
    for (size_t sequence = 0; sequence < kSequenceCount; ++sequence) {
      maybe_restart_or_rewind(sequence);
      const auto rest = std::span(text_by_sequence_[sequence]->tokens)
                            .subspan(model.get_cache().get_length(sequence));
      const auto count = std::min<size_t>(
          {random_.next_bool(0.8) ? 1 : random_.next_below(12), rest.size(), remaining_capacity});
      if (count > 0) chunks.push_back({sequence, rest.first(count)});
      remaining_capacity -= count;
    }
    random_.next_bool(0.15) ? cancel_midway(chunks) : check_logits(chunks, model.forward(chunks));
  }

  Model model;
  size_t started_count = 0;
  size_t rewind_count = 0;
  size_t cancelled_pass_count = 0;
  size_t beyond_window_count = 0;
  double max_error = 0;

 private:
  void maybe_restart_or_rewind(size_t sequence) {
    KvCache& cache = model.get_cache();
    if (text_by_sequence_[sequence] == nullptr || cache.get_length(sequence) == kLength ||
        random_.next_bool(0.55)) {
      text_by_sequence_[sequence] = &texts_[random_.next_below(texts_.size())];
      cache.reuse_prefix(sequence,
                         std::span(text_by_sequence_[sequence]->tokens).first(kLength - 1));
      ++started_count;
    } else if (random_.next_bool(0.3)) {
      const size_t removed_count = random_.next_below(random_.next_bool(0.8) ? 4 : kLength);
      cache.rewind(sequence, cache.get_length(sequence) -
                                 std::min(removed_count, cache.get_length(sequence)));
      ++rewind_count;
    }
  }

  void cancel_midway(std::span<const Chunk> chunks) {
    const std::stop_source stop;
    uint64_t remaining_node_count = random_.next_below(900);
    ForwardOptions options{.run = {.stop = stop.get_token()}};
    options.run.trace = [&](const TracedNode&) {
      if (remaining_node_count-- == 0) stop.request_stop();
    };
    EXPECT_THAT([&] { model.forward(chunks, options); }, FailsWith(ErrorCode::cancelled, ""));
    ++cancelled_pass_count;
  }

  void check_logits(std::span<const Chunk> chunks, std::span<const float> rows) {
    const size_t vocabulary_size = model.get_row_size(OutputKind::logits);
    for (const Chunk& chunk : chunks) {
      const size_t position = model.get_cache().get_length(chunk.sequence) - 1;
      const auto expected = std::span(text_by_sequence_[chunk.sequence]->logits)
                                .subspan(position * vocabulary_size, vocabulary_size);
      const double error = compute_relative_error(rows.first(vocabulary_size), expected);
      EXPECT_LE(error, kTolerance) << "sequence " << chunk.sequence << " at " << position;
      max_error = std::max(max_error, error);
      beyond_window_count += position >= 8 ? 1 : 0;
      rows = rows.subspan(vocabulary_size);
    }
  }

  Random random_{5};
  std::vector<Text> texts_;
  const Text* text_by_sequence_[kSequenceCount]{};
};

TEST(Interleaving, CancelledPassesAndRewindsLeaveNoStaleKey) {
  const Rig rig = open_rig(parse_rig("sim:8x6.1@11GiB"), {.stream_order_seed = 1});
  RandomWorkload workload(make_synthetic_model("tiny-gemma3-48", "f16"), rig);
  const std::vector<Pin>& placement = workload.model.get_placement().stages;
  ASSERT_EQ(std::ranges::count(placement, Pin::host), 0);
  ASSERT_EQ(std::set(placement.begin(), placement.end()).size(), 8);

  while (workload.started_count < 200 && !HasFailure()) workload.step();
  EXPECT_GT(workload.rewind_count, 20);
  EXPECT_GT(workload.cancelled_pass_count, 2);
  EXPECT_GT(workload.beyond_window_count, 50);
  RecordProperty("worst_error", std::to_string(workload.max_error));
}

}  // namespace
}  // namespace temper
