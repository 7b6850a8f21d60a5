// With RigOptions::is_deterministic, a token's logits on a GPU have the same bits in any batch.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper {
namespace {

struct Configuration {
  std::string_view rig;
  std::string_view shape;
  std::string_view type;
  ElementType cache_type = ElementType::f16;
};

// Returns the logits of one text's last token, computed in three ways.
std::vector<std::vector<float>> compute_last_logits(const Configuration& configuration,
                                                    bool is_deterministic) {
  const Rig rig = open_rig(parse_rig(configuration.rig),
                           {.thread_count = 1, .is_deterministic = is_deterministic});
  Model model(make_synthetic_model(configuration.shape, configuration.type), rig.devices(),
              {.context_length = 256,
               .sequence_count = 3,
               .batch_size = 64,
               .cache_type = configuration.cache_type});
  const std::vector<Token> text = make_random_tokens(36);
  const std::span<const Token> tokens(text);
  const std::vector<Token> other_text = make_random_tokens(3, 2);
  std::vector<std::vector<float>> logits;
  const auto record_last_row = [&](std::initializer_list<Chunk> chunks) {
    const auto row = model.forward(chunks).last(model.get_row_size(OutputKind::logits));
    logits.emplace_back(row.begin(), row.end());
  };

  record_last_row({{0, tokens}});

  // A shared prefix, then the rest beside another request.
  const size_t reused_count = model.get_cache().reuse_prefix(1, tokens.first(35));
  record_last_row({{2, other_text}, {1, tokens.subspan(reused_count)}});

  // Chunks of other sizes, and the last token decoded alone.
  model.get_cache().clear(0);
  model.forward(std::array{Chunk{0, tokens.first(6), 0}});
  model.forward(std::array{Chunk{0, tokens.subspan(6, 29), 0}});
  record_last_row({{0, tokens.last(1)}});
  return logits;
}

bool have_equal_bits(const std::vector<std::vector<float>>& rows) {
  return std::ranges::all_of(rows, [&](const std::vector<float>& row) {
    return std::ranges::equal(std::as_bytes(std::span(row)), std::as_bytes(std::span(rows[0])));
  });
}

class GpuDeterminism : public testing::TestWithParam<Configuration> {};

TEST_P(GpuDeterminism, LogitsAreIndependentOfBatchChunksAndPrefixReuse) {
  EXPECT_TRUE(have_equal_bits(compute_last_logits(GetParam(), true)));
}

INSTANTIATE_TEST_SUITE_P(Gpus, GpuDeterminism,
                         testing::Values(Configuration{"sim:h100", "tiny-llama", "q4_k_m"},
                                         Configuration{"sim:8.6", "tiny-qwen3", "bf16"},
                                         Configuration{"sim:6.1", "tiny-llama", "q8_0",
                                                       ElementType::q8_0},
                                         Configuration{"sim:7.5", "tiny-gemma3-48", "f16"}));

TEST(GpuDeterminismControl, DefaultKernelsDependOnTheBatch) {
  EXPECT_FALSE(have_equal_bits(compute_last_logits({"sim:6.1", "tiny-llama", "f16"}, false)));
}

}  // namespace
}  // namespace temper
