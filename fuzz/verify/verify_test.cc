#include "fuzz/verify/verify.h"

#include <gmock/gmock.h>

#include <numeric>

#include "reference/models/forward.h"
#include "runtime/model/model_testing.h"
#include "runtime/rig/rig.h"

namespace temper::verify {
namespace {

using testing::HasSubstr;

// Longer than the windows of the tiny shapes.
constexpr size_t kTokenCount = 40;

Recording record_on(std::span<Device* const> devices, const ModelFile& file,
                    const ModelOptions& options = {}, size_t token_count = kTokenCount) {
  std::vector<Token> tokens(token_count);
  std::iota(tokens.begin(), tokens.end(), 3);
  Model model(file, devices, reserve_token_capacity(options, token_count));
  return record_run(model, tokens);
}

Recording record_on(std::string_view rig, const ModelFile& file, const ModelOptions& options = {},
                    size_t token_count = kTokenCount) {
  return record_on(open_rig(parse_rig(rig), {.thread_count = 1}).devices(), file, options,
                   token_count);
}

// Returns "layer 0, node 'x' (op): message", or "passed".
std::string describe_report(const ModelFile& file, const Recording& recording) {
  const Report report = compare_layers(file, recording);
  if (report.has_passed()) return "passed";
  const StageReport& stage = report.stages.back();
  return stage.name + ", " + stage.violation->node + ": " + stage.violation->message;
}

ModelFile replace_metadata(const ModelFile& file, const Metadata& metadata) {
  ModelFile changed(file.get_format(), metadata);
  for (const StoredTensor& tensor : file.get_tensors()) changed.add_tensor(tensor);
  return changed;
}

TEST(Verify, PassesEveryArchitecture) {
  for (const std::string_view shape :
       {"tiny-llama", "tiny-qwen2", "tiny-qwen3", "tiny-gemma3", "tiny-bert", "tiny-mixtral",
        "tiny-qwen3-moe", "tiny-gpt-oss", "tiny-gemma2", "tiny-phi3", "tiny-nomic-bert"}) {
    for (const std::string_view type : {"f16", "q4_k"}) {
      const ModelFile file = make_synthetic_model(shape, type);
      const Recording recording = record_on("cpu", file);
      EXPECT_EQ(describe_report(file, recording), "passed") << shape << " " << type;
      EXPECT_LT(compare_end_to_end(file, recording).relative_error, type == "f16" ? 0.01 : 0.05)
          << shape << " " << type;
    }
  }
}

TEST(Verify, ChecksTheLogitsAfterTheirCap) {
  const ModelFile file = make_synthetic_model("tiny-gemma3", "f16");
  const ModelFile capped = replace_key(file, "gemma3.final_logit_softcapping", 2.0F);
  EXPECT_EQ(describe_report(capped, record_on("cpu", capped)), "passed");
  EXPECT_THAT(describe_report(capped, record_on("cpu", file)), HasSubstr("output"));
}

TEST(Verify, ResultIsIndependentOfThreadCount) {
  const ModelFile file = make_synthetic_model("tiny-llama", "q4_k");
  const Recording single_threaded = record_on("cpu", file);
  const Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  Model model(file, rig.devices(), reserve_token_capacity({}, kTokenCount));
  ThreadPool pool(3);
  const Recording multithreaded = record_run(model, single_threaded.tokens, &pool);
  EXPECT_EQ(describe_report(file, multithreaded), "passed");
  for (size_t stage = 0; stage < single_threaded.stages.size(); ++stage) {
    EXPECT_EQ(multithreaded.stages[stage].stats.worst_ratio,
              single_threaded.stages[stage].stats.worst_ratio);
    EXPECT_TRUE(multithreaded.stages[stage].attention_output.exact ==
                single_threaded.stages[stage].attention_output.exact);
  }
  EXPECT_TRUE(compare_end_to_end(file, single_threaded, &pool).reference ==
              compare_end_to_end(file, single_threaded).reference);
}

TEST(Verify, PassesInChunksWithAQuantizedCache) {
  const ModelFile file = make_synthetic_model("tiny-gemma3", "q8_0");
  const ModelOptions options{.batch_size = 7, .cache_type = ElementType::q8_0, .page_size = 4};
  EXPECT_EQ(describe_report(file, record_on("cpu", file, options)), "passed");
}

TEST(Verify, PassesAcrossSimulatedGpus) {
  const ModelFile file = make_synthetic_model("tiny-llama", "q4_0");
  EXPECT_EQ(describe_report(file, record_on("sim:6.1,12.0", file, {}, 5)), "passed");
}

TEST(Verify, PassesWithExpertsOnTheHostAndOnASimulatedGpu) {
  const ModelFile file = make_synthetic_model("tiny-gpt-oss", "mxfp4");
  EXPECT_EQ(describe_report(file, record_on("sim:8.6", file, {.gpu_expert_layer_count = 1}, 3)),
            "passed");
}

// The router's bias is all that tells the scores apart, and in f32 adding it changes none of them.
TEST(Verify, FollowsTheRoutingThroughNearTies) {
  ModelFile file = make_synthetic_model("tiny-gpt-oss", "f32");
  file = replace_tensor(file, make_filled_tensor("blk.0.ffn_gate_inp.weight", {4, 256}, 1));
  file = replace_tensor(
      file, {"blk.0.ffn_gate_inp.bias", {ElementType::f32, {4}}, [] {
               return SharedBytes::from_container(std::vector{0.0F, 1e-12F, 2e-12F, 3e-12F});
             }});
  const Recording recording = record_on("cpu", file, {.cache_type = ElementType::f32}, 4);
  EXPECT_THAT(recording.stages[0].experts.exact, testing::ElementsAre(0, 1, 0, 1, 0, 1, 0, 1));
  EXPECT_EQ(describe_report(file, recording), "passed");
  EXPECT_LT(compare_end_to_end(file, recording).relative_error, 1e-4);
  // On its own, the reference selects the experts 3 and 2.
  EXPECT_GT(
      compute_relative_error(recording.result, reference::run_forward_pass(file, recording.tokens)),
      0.1);
}

TEST(Verify, PassesASingleToken) {
  const ModelFile file = make_synthetic_model("tiny-llama", "f32");
  EXPECT_EQ(describe_report(file, record_on("cpu", file, {}, 1)), "passed");
}

class WrongModel : public testing::Test {
 protected:
  // The runtime loads `modified`, and the reference reads the original file.
  std::string describe_mismatch(const ModelFile& modified) const {
    return describe_report(file_, record_on("cpu", modified));
  }

  ModelFile file_ = make_synthetic_model("tiny-llama", "q4_0");
};

TEST_F(WrongModel, DetectsARopeBaseOffByOnePercent) {
  const auto base = file_.get_metadata().get<double>("llama.rope.freq_base");
  EXPECT_THAT(describe_mismatch(replace_key(file_, "llama.rope.freq_base", base * 1.01)),
              HasSubstr("layer 0, node 'blk.0.attn_q.rope'"));
}

// Over the prompt, the slowest pair's angle changes by less than 10^-5.
TEST_F(WrongModel, DetectsARopeScalingThatOnlyLongContextsShow) {
  std::vector<float> divisors(32, 1);
  divisors.back() = 1.001F;
  ModelFile scaled = file_;
  scaled.add_tensor({"rope_freqs.weight", {ElementType::f32, {32}}, [=] {
                       return SharedBytes::from_container(std::vector(divisors));
                     }});
  EXPECT_THAT(describe_mismatch(scaled), HasSubstr("at position 131071 the rotation of pair 31"));
}

TEST_F(WrongModel, DetectsAWrongRopePairing) {
  // Apart from its optional biases, Qwen2 is Llama with the other RoPE pairing.
  Metadata metadata;
  for (const auto& [key, value] : file_.get_metadata().get_entries()) {
    metadata.set_encoded(key.starts_with("llama.") ? "qwen2" + key.substr(5) : key, value);
  }
  metadata.set<std::string>("general.architecture", "qwen2");
  EXPECT_THAT(describe_report(replace_metadata(file_, metadata), record_on("cpu", file_)),
              HasSubstr("layer 0, node 'blk.0.attn_q.rope'"));
}

TEST_F(WrongModel, DetectsAWrongEpsilon) {
  EXPECT_THAT(
      describe_mismatch(replace_key(file_, "llama.attention.layer_norm_rms_epsilon", 1e-3F)),
      HasSubstr("layer 0, node 'blk.0.attn_norm'"));
}

TEST_F(WrongModel, DetectsAWindowOffByOne) {
  file_ = make_synthetic_model("tiny-gemma3", "q4_0");
  const std::string key = "gemma3.attention.sliding_window";
  EXPECT_THAT(
      describe_mismatch(replace_key(file_, key, file_.get_metadata().get<int64_t>(key) + 1)),
      HasSubstr("layer 0, node 'blk.0.attention'"));
}

TEST_F(WrongModel, DetectsAWrongChoiceOfExperts) {
  file_ = make_synthetic_model("tiny-gpt-oss", "q4_0");
  const ModelFile unbiased =
      replace_tensor(file_, make_filled_tensor("blk.0.ffn_gate_inp.bias", {4}, 0));
  EXPECT_THAT(describe_mismatch(unbiased), HasSubstr("layer 0, node 'blk.0.routing.experts'"));
}

TEST_F(WrongModel, DetectsWrongSinksAndAWrongAttentionCap) {
  file_ = make_synthetic_model("tiny-gpt-oss", "q4_0");
  EXPECT_THAT(describe_mismatch(
                  replace_tensor(file_, make_filled_tensor("blk.0.attn_sinks.weight", {4}, 1))),
              HasSubstr("layer 0, node 'blk.0.attention'"));
  file_ = make_synthetic_model("tiny-gemma2", "q4_0");
  EXPECT_THAT(describe_mismatch(replace_key(file_, "gemma2.attn_logit_softcapping", 2.02F)),
              HasSubstr("layer 0, node 'blk.0.attention'"));
}

TEST_F(WrongModel, DetectsWrongRowsOfAFusedMatrix) {
  file_ = make_synthetic_model("tiny-phi3", "q4_0");
  StoredTensor other = file_.get_tensor("blk.1.ffn_up.weight");
  other.name = "blk.0.ffn_up.weight";
  EXPECT_THAT(describe_mismatch(replace_tensor(file_, other)),
              HasSubstr("differs from 'blk.0.ffn_up.weight[0:512]'"));
}

TEST_F(WrongModel, DetectsAWeightThatOverflows) {
  const ModelFile corrupted =
      replace_tensor(file_, make_filled_tensor("blk.1.ffn_up.weight", {512, 256}, 3e38F));
  EXPECT_THAT(describe_report(corrupted, record_on("cpu", corrupted)),
              testing::AllOf(HasSubstr("layer 1, node 'blk.1.ffn_up'"), HasSubstr("too large")));
}

// Computes GELU when it is asked for SiLU.
class WrongActivationDevice : public Device {
 public:
  explicit WrongActivationDevice(Device& real) : real_(real) {}

  std::unique_ptr<const Kernel> prepare(const KernelRequest& original) const override {
    KernelRequest call = original;
    if (call.op == Op::silu) call.op = Op::gelu_tanh;
    return real_.prepare(call);
  }

  std::string get_name() const override { return real_.get_name(); }
  size_t get_alignment() const override { return real_.get_alignment(); }
  uint64_t get_available_memory() const override { return real_.get_available_memory(); }
  DevicePointer allocate(size_t bytes) override { return real_.allocate(bytes); }
  void release(DevicePointer memory, size_t bytes) noexcept override {
    real_.release(memory, bytes);
  }
  std::unique_ptr<Stream> open_stream() override { return real_.open_stream(); }
  bool can_copy_from(Device& source) override { return real_.can_copy_from(source); }
  size_t get_packed_bytes(const TensorType& matrix) const override {
    return real_.get_packed_bytes(matrix);
  }
  void pack_weights(const TensorType& matrix, const std::byte* rows, DevicePointer to) override {
    real_.pack_weights(matrix, rows, to);
  }

 private:
  Device& real_;
};

TEST_F(WrongModel, DetectsAWrongKernel) {
  const Rig rig = open_rig(parse_rig("cpu"), {.thread_count = 1});
  WrongActivationDevice device(rig.get_host());
  Device* const devices[] = {&device};
  EXPECT_THAT(describe_report(file_, record_on(devices, file_)),
              testing::AllOf(HasSubstr("layer 0"), HasSubstr("(silu): kernel"),
                             HasSubstr("on the cpu: element [0, 0]")));
}

}  // namespace
}  // namespace temper::verify
