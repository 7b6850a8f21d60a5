#include <gmock/gmock.h>

#include "fuzz/case/case_file.h"
#include "fuzz/check/check.h"
#include "fuzz/check/completion_check.h"
#include "fuzz/check/failure.h"
#include "reference/models/forward.h"
#include "runtime/base/error_testing.h"
#include "runtime/model/convert/gguf_conversion.h"

namespace temper::fuzz {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Case make_serving_case() {
  return parse_case(R"({"format": 1,
    "model": {"architecture": "gemma3", "width": 8, "ffn_width": 8, "head_width": 4, "window": 2,
              "context": 8, "sequences": 2, "batch": 4, "page_size": 2},
    "requests": [{"prompt": [5, 6, 7], "max_tokens": 2}, {"prompt": [5, 6], "cancel_after": 0},
                 {"wait": 9, "keep": 2, "prompt": [9]}, {"keep": 3, "prompt": [1, 2, 3, 4, 5, 6]}]})");
}

TEST(ModelCheck, EveryCorruptionIsDetectedOrHarmless) {
  for (uint8_t corruption = 0; corruption <= static_cast<uint8_t>(kLastModelCorruption);
       ++corruption) {
    Case test_case = make_serving_case();
    test_case.model->corruption = static_cast<ModelCorruption>(corruption);
    const Result result = check_case(test_case);
    EXPECT_EQ(result.verdict, Verdict::pass) << result.message;
    const bool is_harmless = test_case.model->corruption <= ModelCorruption::duplicate_token;
    EXPECT_EQ(result.outcome, is_harmless ? Outcome{} : Outcome{ErrorCode::invalid_model});
    EXPECT_EQ(result.checked_value_count, is_harmless ? 3 * test_case.model->vocabulary_size : 0);
  }
}

// Fails allocations `first`, `first + stride`, ... in turn. Returns the last index whose fault
// fired.
uint64_t fail_allocations(Case test_case, uint64_t first, uint64_t stride) {
  for (uint64_t allocation_index = first;; allocation_index += stride) {
    test_case.faults.fail_host_allocation = allocation_index;
    const Result result = check_case(test_case);
    EXPECT_EQ(result.verdict, Verdict::pass)
        << "allocation " << allocation_index << ": " << result.message;
    if (result.fired_fault_count == 0) return allocation_index - stride;
  }
}

TEST(ModelCheck, LoadingAndServingRecoverFromFailedAllocations) {
  if (!is_operator_new_replaced()) GTEST_SKIP();
  Case idle = make_serving_case();
  idle.model->requests.clear();
  const uint64_t load_allocation_count = fail_allocations(idle, 0, 29);
  EXPECT_GT(load_allocation_count, 100);
  EXPECT_GT(fail_allocations(make_serving_case(), load_allocation_count, 1),
            load_allocation_count + 100);
}

TEST(ModelCheck, UnsupportedShapePassesOnlyIfExpected) {
  Case test_case = make_serving_case();
  test_case.model->cache_type = ElementType::q8_0;
  EXPECT_EQ(check_case(test_case).verdict, Verdict::wrong_error);
  test_case.graphs.front().expect = {{ErrorCode::unsupported}};
  EXPECT_EQ(check_case(test_case).verdict, Verdict::pass);
  test_case.model->head_dim = 32;
  EXPECT_EQ(check_case(test_case).verdict, Verdict::wrong_error);
}

TEST(ModelCheck, EachLayoutHasItsPublishedTensorsAndPasses) {
  const struct {
    const char* members;
    const char* tensor_suffix;
  } layouts[] = {
      {R"("experts": 11, "directory": true)", "block_sparse_moe.experts.10.w2.weight"},
      {R"("experts": 3, "directory": true, "alternative_layout": true)", "mlp.gate.weight"},
      {R"("experts": 11, "alternative_layout": true)", "ffn_down.10.weight"},
      {R"("architecture": "qwen3moe", "experts": 3, "directory": true)", "2.up_proj.weight"},
      {R"("architecture": "gpt-oss", "experts": 3, "directory": true)", "gate_up_proj_bias"},
      {R"("architecture": "gpt-oss", "experts": 3, "alternative_layout": true)", "attn_qkv.bias"},
      {R"("architecture": "phi3", "directory": true)", "self_attn.qkv_proj.weight"},
      {R"("architecture": "nomic-bert", "tied": true, "directory": true)", "attn.Wqkv.weight"}};
  for (const auto& [members, tensor_suffix] : layouts) {
    SCOPED_TRACE(members);
    const Case test_case = parse_case(fmt::format(
        R"({{"format": 1, "model": {{"ffn_width": 16, "verified_tokens": 3, {}}}}})", members));
    EXPECT_EQ(parse_case(format_case(test_case)).model, test_case.model);
    const ModelFile file = ModelSource(*test_case.model, 0).get_unmodified();
    EXPECT_THAT(file.get_tensors(), testing::Contains(testing::Field(
                                        &StoredTensor::name, testing::EndsWith(tensor_suffix))));
    const Result result = check_case(test_case);
    EXPECT_EQ(result.verdict, Verdict::pass) << result.message;
    if (test_case.model->is_directory) {
      EXPECT_NO_THROW(convert_to_gguf(file));
    }
  }
}

TEST(ModelCheck, CaseFileContainsEitherModelOrNodes) {
  EXPECT_THAT([] { parse_case(R"({"format": 1, "model": {}, "nodes": []})"); },
              FailsWith(ErrorCode::invalid_argument, "nodes"));
  EXPECT_THAT([] { parse_case(R"({"format": 1, "model": {"layers": 0}})"); },
              FailsWith(ErrorCode::invalid_argument, "model.layers"));
}

TEST(CompletionCheck, RejectsAWrongTokenTextOrFinishReason) {
  const Case test_case = make_serving_case();
  const Rig rig = open_rig(test_case.rig);
  Result result;
  ModelFixture fixture{test_case,
                       *test_case.model,
                       rig,
                       result,
                       ModelSource(*test_case.model, 0),
                       HostAllocationFault({})};
  const auto tokenizer = load_tokenizer(fixture.source.get_unmodified());
  const std::vector<double> logits =
      reference::run_forward_pass(fixture.source.get_unmodified(), std::vector{5});
  const auto check = [&](auto logit, std::string_view suffix, FinishReason reason) {
    const auto token = static_cast<Token>(logit - logits.begin());
    const std::string piece = tokenizer->decode_token(token);
    const std::string text = (static_cast<uint8_t>(piece[0]) < 0x80 ? piece : "\uFFFD");
    Completion completion{{5}, {token}, text + std::string(suffix), reason};
    completion.logits.assign(logits.begin(), logits.end());
    check_completion(fixture, *tokenizer, {}, completion);
  };
  const auto [worst, best] = std::ranges::minmax_element(logits);
  check(best, "", FinishReason::length);
  EXPECT_THAT([&] { check(worst, "", FinishReason::length); },
              ThrowsMessage<Failure>(HasSubstr("from the same logits")));
  EXPECT_THAT([&] { check(best, "x", FinishReason::length); },
              ThrowsMessage<Failure>(HasSubstr("expected text")));
  EXPECT_THAT([&] { check(best, "", FinishReason::stop); },
              ThrowsMessage<Failure>(HasSubstr("expected finish reason")));
}

}  // namespace
}  // namespace temper::fuzz
