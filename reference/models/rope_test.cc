// The expected values are from transformers 5.17.
#include "reference/models/rope.h"

#include <gtest/gtest.h>

namespace temper::reference {
namespace {

RopeSpec read_rope_from_config(std::string_view config) {
  const TemporaryDirectory directory;
  write_file_atomically(directory / "config.json", config);
  return read_rope({ModelFormat::hugging_face, read_json_metadata(directory / "config.json")}, 64,
                   1e4);
}

// Checks an unscaled pair, an interpolated pair and a fully scaled pair.
void expect_frequencies(const RopeSpec& rope, double fast, double blended, double slow) {
  ASSERT_EQ(rope.frequencies.size(), 32);
  EXPECT_NEAR(rope.frequencies[5] / fast, 1, 1e-6);
  EXPECT_NEAR(rope.frequencies[16] / blended, 1, 1e-6);
  EXPECT_NEAR(rope.frequencies[31] / slow, 1, 1e-6);
}

TEST(Rope, ScalesAsLlama3) {
  const RopeSpec rope = read_rope_from_config(R"({
    "model_type": "llama", "rope_theta": 500000,
    "rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
                     "high_freq_factor": 4, "original_max_position_embeddings": 8192}})");
  expect_frequencies(rope, 0.12868738174438477, 0.000429556705057621, 9.418306490260875e-08);
  EXPECT_EQ(rope.magnitude, 1);
}

TEST(Rope, ScalesAsYarn) {
  const RopeSpec rope = read_rope_from_config(R"({
    "model_type": "qwen3",
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4,
                        "original_max_position_embeddings": 32768}})");
  expect_frequencies(rope, 0.11547820270061493, 0.0005833333707414567, 3.8498163235090033e-07);
  EXPECT_DOUBLE_EQ(rope.magnitude, 1.138629436111989);
}

TEST(Rope, TakesTheOriginalLengthOfGptOssFromTheTopLevel) {
  const RopeSpec rope = read_rope_from_config(
      R"({"model_type": "gpt_oss", "rope_theta": 1e4, "original_max_position_embeddings": 1024})");
  expect_frequencies(rope, 0.23713736236095428, 0.0016777546843513846, 4.16725470131496e-06);
}

}  // namespace
}  // namespace temper::reference
