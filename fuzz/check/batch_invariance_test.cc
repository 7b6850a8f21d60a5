#include "fuzz/check/batch_invariance.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "fuzz/case/case_file.h"
#include "fuzz/check/check.h"
#include "fuzz/check/failure.h"
#include "runtime/quantize/mix.h"

namespace temper::fuzz {
namespace {

// Concurrent requests that share a prefix, on lazily packed weights.
Case make_concurrent_case() {
  return parse_case(R"({"format": 1, "threads": 2, "packed_rows": 0,
    "model": {"architecture": "llama", "width": 32, "ffn_width": 32, "head_width": 32, "group": 3,
              "layers": 1, "context": 24, "sequences": 2, "batch": 12, "page_size": 4},
    "requests": [{"prompt": [5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17], "max_tokens": 4},
                 {"wait": 2, "prompt": [5, 6, 7, 8, 9, 10, 11, 12, 13, 3], "max_tokens": 3}]})");
}

void expect_pass_on_every_instruction_set(Case test_case) {
  for (const InstructionSet set : get_supported_instruction_sets()) {
    test_case.max_instruction_set = set;
    const Result result = check_case(test_case);
    EXPECT_EQ(result.verdict, Verdict::pass) << get_name(set) << ": " << result.message;
  }
}

TEST(BatchInvariance, HoldsForEveryWeightType) {
  for (const Mix& mix : list_mixes()) {
    SCOPED_TRACE(mix.name);
    Case test_case = make_concurrent_case();
    ModelCase& model = *test_case.model;
    model.type = mix.name;
    model.hidden_size = model.intermediate_size = std::max<int64_t>(32, get_block_size(mix.base));
    model.verified_token_count = 1;
    expect_pass_on_every_instruction_set(test_case);
  }
}

TEST(BatchInvariance, HoldsForLongTextsInEveryCacheType) {
  using enum ElementType;
  for (const ElementType type : {f32, f16, bf16, q8_0}) {
    SCOPED_TRACE(get_name(type));
    Case test_case = make_concurrent_case();
    ModelCase& model = *test_case.model;
    model.architecture = type == f16 ? "gemma3" : "llama";
    model.context_length = 540;
    model.cache_type = type;
    model.verified_token_count = 1;
    expect_pass_on_every_instruction_set(test_case);
  }
}

TEST(BatchInvariance, ReportsALogitThatDiffersByOneUlp) {
  const ModelSource source(*make_concurrent_case().model, 0);
  const Rig rig = open_rig(parse_rig("cpu"));
  Model model(source.get_unmodified(), rig.devices());
  const std::vector<Token> tokens{5, 6, 7};
  const std::span<const float> row = model.forward(std::array{Chunk{0, tokens}});
  std::vector logits(row.begin(), row.end());
  const auto check_logits = [&] {
    RecordedRows recorded{.tokens = tokens};
    recorded.add_row(logits);
    check_rows_repeat(model, recorded);
  };
  check_logits();
  logits[9] = std::nextafter(logits[9], INFINITY);
  EXPECT_THAT(check_logits, testing::ThrowsMessage<Failure>(testing::HasSubstr("position 2 of 3")));
}

}  // namespace
}  // namespace temper::fuzz
