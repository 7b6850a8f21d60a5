#include "runtime/model/model.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <array>

#include "reference/models/forward.h"
#include "runtime/base/error_testing.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/formats/gguf.h"
#include "runtime/model/model_testing.h"

namespace temper {
namespace {

using enum ErrorCode;

constexpr std::string_view kDecoders[] = {"tiny-llama", "tiny-gemma3", "tiny-qwen2", "tiny-qwen3"};

class ModelTest : public testing::Test {
 protected:
  std::vector<float> compute_rows(const ModelFile& file,
                                  const ModelOptions& options = {.logit_row_count = 64}) {
    Model model(file, devices, options);
    return compute_all_rows(model, tokens);
  }
  double compute_error(const ModelFile& file,
                       const ModelOptions& options = {.logit_row_count = 64}) {
    return compute_relative_error(compute_rows(file, options),
                                  reference::run_forward_pass(file, tokens));
  }

  std::unique_ptr<Device> cpu = open_cpu_device({.threads = 1});
  std::array<Device*, 1> devices{cpu.get()};
  std::vector<Token> tokens = make_random_tokens(48);  // Longer than tiny-gemma3's window.
};

TEST_F(ModelTest, EveryArchitectureAndFormatAgreesWithTheReference) {
  for (const std::string_view shape :
       {"tiny-llama", "tiny-gemma3", "tiny-qwen2", "tiny-qwen3", "tiny-bert"}) {
    for (const ElementType type : get_weight_types()) {
      EXPECT_LE(compute_error(make_synthetic_model(shape, get_name(type))),
                is_float(type) ? kFloatTolerance : kQuantizedTolerance)
          << shape << ":" << get_name(type);
    }
  }
}

TEST_F(ModelTest, OverwrittenFileIsAnErrorAtTheNextPass) {
  const TemporaryDirectory directory;
  const std::string path = directory / "model.gguf";
  write_gguf(path, make_synthetic_model("tiny-llama", "f16"));
  Model model(open_model_file(path), devices, {.logit_row_count = 64, .lazy_packing = true});
  File(path, O_WRONLY | O_TRUNC).write("other contents");
  EXPECT_THAT([&] { compute_all_rows(model, tokens); }, FailsWith(invalid_model, "overwritten"));
}

TEST_F(ModelTest, EveryRopeSettingShowsInTheLogitsAndAgreesWithTheReference) {
  const ModelFile unscaled = make_synthetic_model("tiny-llama", "f16");
  const ModelFile scaled = replace_key(unscaled, "llama.rope.scaling.factor", 4.0F);
  const ModelFile variants[] = {
      replace_key(unscaled, "llama.rope.freq_base", 2e4F),
      replace_key(unscaled, "llama.rope.dimension_count", uint32_t{32}),
      replace_key(unscaled, "llama.rope.scaling.attn_factor", 1.2F),
      replace_tensor(unscaled, make_filled_tensor("rope_freqs.weight", {32}, 2)),
      replace_key(scaled, "llama.rope.scaling.type", std::string("linear")),
      replace_key(replace_key(scaled, "llama.rope.scaling.type", std::string("yarn")),
                  "llama.rope.scaling.original_context_length", uint32_t{64})};
  for (const ModelFile& variant : variants) {
    SCOPED_TRACE(&variant - variants);
    EXPECT_GT(compute_relative_error(compute_rows(variant), compute_rows(unscaled)),
              kQuantizedTolerance);
    EXPECT_LE(compute_error(variant), kFloatTolerance);
  }
}

TEST_F(ModelTest, Gemma3AppliesTheLogitCapAndOllamasYarnKeys) {
  const ModelFile file =
      edit_model(make_synthetic_model("tiny-gemma3", "f16"), [](Metadata& keys, auto&) {
        keys.set("gemma3.rope.scaling.type", std::string("yarn"));
        keys.set("gemma3.rope.scaling.factor", 4.0F);
      });
  for (const char* key : {"gemma3.final_logit_softcapping", "gemma3.rope.scaling.beta_fast"}) {
    const ModelFile variant = replace_key(file, key, 2.0F);
    EXPECT_GT(compute_relative_error(compute_rows(variant), compute_rows(file)), 0.002) << key;
    EXPECT_LE(compute_error(variant, {.cache_type = ElementType::f32}), 1e-4) << key;
  }
}

TEST_F(ModelTest, EveryCacheTypeAgreesWithTheReference) {
  const ModelFile file = make_synthetic_model("tiny-gemma3", "f16");
  EXPECT_LE(compute_error(file, {.cache_type = ElementType::f32}), 1e-4);
  EXPECT_LE(compute_error(file, {.cache_type = ElementType::q8_0}), kQuantizedTolerance);
}

// Runs on each decoder, with float and with quantized weights.
class Agreement : public ModelTest,
                  public testing::WithParamInterface<std::tuple<std::string_view, bool>> {
 protected:
  void expect_rows_from(size_t position, std::span<const float> rows) {
    const size_t row_size = expected_rows.size() / tokens.size();
    EXPECT_LE(compute_relative_error(
                  rows, std::span(expected_rows).subspan(position * row_size, rows.size())),
              is_quantized ? kQuantizedTolerance : kFloatTolerance)
        << "from position " << position;
  }

  bool is_quantized = std::get<1>(GetParam());
  ModelFile file = make_synthetic_model(std::get<0>(GetParam()), is_quantized ? "q4_0" : "f16");
  std::vector<float> expected_rows = compute_rows(file);
};

TEST_P(Agreement, AcrossPrefillChunking) {
  for (const int64_t batch_size : {1, 2, 7, 33}) {
    Model model(file, devices,
                {.batch_size = batch_size, .logit_row_count = 5, .page_size = batch_size});
    expect_rows_from(0, compute_all_rows(model, tokens));
    model.get_cache().clear(0);
    model.forward_in_batches(
        {0, tokens}, [&](std::span<const float> row) { expect_rows_from(tokens.size() - 1, row); });
  }
}

TEST_P(Agreement, AcrossBatchSize) {
  for (const size_t sequence_count : {2, 3, 9}) {
    Model model(file, devices,
                {.sequence_count = static_cast<int64_t>(sequence_count), .page_size = 4});
    // Sequence n takes n + 1 tokens at a time, so all are at different positions.
    for (size_t round = 0; round < tokens.size() / sequence_count; ++round) {
      std::vector<Chunk> chunks;
      chunks.reserve(sequence_count);
      for (size_t sequence = 0; sequence < sequence_count; ++sequence) {
        chunks.push_back(
            {sequence, std::span(tokens).subspan(round * (sequence + 1), sequence + 1)});
      }
      const std::span<const float> rows = model.forward(chunks);
      const size_t row_size = rows.size() / sequence_count;
      for (size_t sequence = 0; sequence < sequence_count; ++sequence) {
        expect_rows_from((round + 1) * (sequence + 1) - 1,
                         rows.subspan(sequence * row_size, row_size));
      }
    }
  }
}

TEST_P(Agreement, AcrossCacheReuse) {
  Model model(file, devices, {.sequence_count = 2, .page_size = 4});
  std::vector<Token> other(tokens.begin(), tokens.begin() + 43);
  other[42] = 0;
  compute_all_rows(model, other, 0);
  ASSERT_EQ(model.get_cache().reuse_prefix(1, tokens), 40);
  expect_rows_from(40, compute_all_rows(model, std::span(tokens).subspan(40), 1));
  ASSERT_EQ(model.get_cache().rewind(0, 42), 42);
  expect_rows_from(42, compute_all_rows(model, std::span(tokens).subspan(42), 0));
  const size_t retained_length = model.get_cache().rewind(1, 9);
  expect_rows_from(retained_length,
                   compute_all_rows(model, std::span(tokens).subspan(retained_length), 1));
}

INSTANTIATE_TEST_SUITE_P(Decoders, Agreement,
                         testing::Combine(testing::ValuesIn(kDecoders), testing::Bool()));

TEST_F(ModelTest, SharesCastsAndSkipsUnrequestedRows) {
  Model model(make_synthetic_model("tiny-llama", "q4_0"), devices);
  std::map<std::string, int64_t> rows;
  int cast_count = 0;
  const ModelGraph* graph = nullptr;
  ForwardOptions options{
      .inspect = [&](const ModelGraph& built, const Bindings&) { graph = &built; }};
  options.run.trace = [&](const TracedNode& traced) {
    rows[graph->graph.get_names().describe(traced.node)] = traced.launch.request.output.shape[0];
    cast_count += traced.launch.request.op == Op::cast ? 1 : 0;
  };
  model.forward_in_batches({0, tokens}, [](auto) {}, options);
  EXPECT_EQ(cast_count, 2 * 4 + 1);
  EXPECT_EQ(rows["'blk.0.ffn_up'"], 48);
  EXPECT_EQ(rows["'blk.1.attn_output'"], 1);
  EXPECT_EQ(rows["'logits'"], 1);
}

TEST_F(ModelTest, ReadsEachTensorOnceAndReleasesIt) {
  std::vector<std::weak_ptr<const void>> reads;
  const ModelFile file = edit_model(make_synthetic_model("tiny-llama", "q4_0"),
                                    [&](Metadata&, std::vector<StoredTensor>& tensors) {
                                      for (StoredTensor& tensor : tensors) {
                                        tensor.read = [&reads, read = tensor.read] {
                                          EXPECT_TRUE(reads.empty() || reads.back().expired());
                                          SharedBytes bytes = read();
                                          reads.push_back(bytes.owner);
                                          return bytes;
                                        };
                                      }
                                    });
  Model model(file, devices);
  compute_all_rows(model, tokens);
  EXPECT_EQ(reads.size(), file.get_tensors().size());
}

// Kernels for small batches need scratch memory per thread, which those for large batches may not.
TEST_F(ModelTest, NoPassAllocatesBeyondTheLoad) {
  const auto host = open_cpu_device({.threads = 24, .instruction_set = InstructionSet::portable});
  const std::array<Device*, 1> host_devices{host.get()};
  const SyntheticShape wide{"wide", "llama", 2, 256, 2048, 1, 1, 32, 512, 64, true, 1e-5F, 1e4};
  for (const char* type : {"f32", "q8_0"}) {
    Model model(make_synthetic_model(wide, type, 1), host_devices, {.batch_size = 34});
    const uint64_t available = host->get_available_memory();
    for (size_t count = 1; count <= 34; ++count) {
      model.get_cache().clear(0);
      model.forward_in_batches({0, std::span(tokens).first(count)}, [](auto) {});
      ASSERT_EQ(host->get_available_memory(), available) << type << " x " << count;
    }
  }
}

class LazyPacking : public ModelTest {
 protected:
  ModelFile save_and_reopen(const ModelFile& file) const {
    write_gguf(directory / "model.gguf", file);
    return open_model_file(directory / "model.gguf");
  }

  TemporaryDirectory directory;
};

TEST_F(LazyPacking, GivesTheSameBitsInEveryPassAndEnds) {
  for (const auto& [shape, type] : {std::pair{"tiny-llama", "f16"}, {"tiny-gemma3", "q4_k_m"}}) {
    Model packed(make_synthetic_model(shape, type), devices);
    Model lazy(save_and_reopen(make_synthetic_model(shape, type)), devices, {.lazy_packing = true});
    EXPECT_TRUE(packed.is_packed());
    size_t unpacked_pass_count = 0;
    for (const Token& token : tokens) {
      EXPECT_EQ(compute_all_rows(lazy, {&token, 1}), compute_all_rows(packed, {&token, 1}))
          << shape;
      unpacked_pass_count += lazy.is_packed() ? 0 : 1;
    }
    EXPECT_EQ(unpacked_pass_count, 1);
  }
}

TEST_F(LazyPacking, IsOnlyForMappedWeightsAndShortPrompts) {
  const ModelFile file = make_synthetic_model("tiny-llama", "q4_0");
  EXPECT_TRUE(Model(file, devices, {.lazy_packing = true}).is_packed());
  Model model(save_and_reopen(file), devices, {.batch_size = 32, .lazy_packing = true});
  const std::stop_source stop;
  stop.request_stop();
  EXPECT_THAT(
      [&] {
        model.forward_in_batches({0, tokens}, [](auto) {}, {.run = {.stop = stop.get_token()}});
      },
      FailsWith(cancelled, ""));
  EXPECT_FALSE(model.is_packed());
  model.forward_in_batches({0, tokens}, [](auto) {});
  EXPECT_TRUE(model.is_packed());
}

TEST_F(LazyPacking, RejectsCorruptedWeightsAtLoad) {
  const ModelFile file =
      save_and_reopen(replace_tensor(make_synthetic_model("tiny-llama", "f32"),
                                     make_filled_tensor("blk.1.ffn_up.weight", {512, 256}, NAN)));
  EXPECT_THAT([&] { Model(file, devices, {.lazy_packing = true}); },
              FailsWith(invalid_model, "'blk.1.ffn_up.weight' holds"));
}

TEST_F(ModelTest, ARejectedOrCancelledPassChangesNothing) {
  const ModelFile file = make_synthetic_model("tiny-llama", "f16");
  Model model(file, devices, {.context_length = 48, .sequence_count = 2, .batch_size = 40});
  const std::span<const Token> text = tokens;
  compute_all_rows(model, text.first(40));
  const auto expect_failure = [&](std::vector<Chunk> chunks, ErrorCode code,
                                  const std::string& message_part,
                                  const ForwardOptions& options = {}) {
    EXPECT_THAT([&] { model.forward(chunks, options); }, FailsWith(code, message_part));
  };
  const Token unknown[] = {1024};
  expect_failure({{0, text.first(9)}}, limit_exceeded, "49 tokens, and the context holds 48");
  expect_failure({{1, text.first(41)}}, limit_exceeded, "41 tokens");
  expect_failure({{1, text.first(3), 3}}, limit_exceeded, "3 rows");
  expect_failure({{1, unknown}}, invalid_argument, "token 1024");
  expect_failure({{2, text.first(1)}}, invalid_argument, "sequence 2");
  expect_failure({{0, text.first(1)}, {0, text.first(1)}}, invalid_argument, "twice");
  expect_failure({{0, {}}}, invalid_argument, "0 tokens");
  const std::stop_source stop;
  expect_failure({{0, text.first(8)}}, cancelled, "",
                 {.run = {.stop = stop.get_token(), .trace = [&](const TracedNode& traced) {
                            if (traced.launch.request.op == Op::attention) stop.request_stop();
                          }}});

  const std::vector<float> rest = compute_all_rows(model, text.subspan(40));
  const std::vector<float> expected_rows = compute_rows(file);
  EXPECT_LE(compute_relative_error(rest, std::span(expected_rows).last(rest.size())),
            kFloatTolerance);
}

TEST_F(ModelTest, RejectsInvalidOptionsAndWeights) {
  const ModelFile file = make_synthetic_model("tiny-llama", "f16");
  EXPECT_THAT([&] { compute_rows(file, {.context_length = 0}); },
              FailsWith(invalid_argument, "context"));
  EXPECT_THAT([&] { compute_rows(file, {.cache_type = ElementType::q4_0}); },
              FailsWith(invalid_argument, "q4_0"));
  EXPECT_THAT([&] { compute_rows(file, {.sequence_count = 1 << 22}); },
              FailsWith(limit_exceeded, "positions"));
  EXPECT_THAT(
      [&] { compute_rows(make_synthetic_model("llama-2-7b", "f16"), {.sequence_count = 100'000}); },
      FailsWith(out_of_memory, "of KV cache"));
  EXPECT_THAT(
      [&] {
        compute_rows(replace_tensor(file, make_filled_tensor("blk.1.ffn_norm.weight", {256}, NAN)));
      },
      FailsWith(invalid_model, "blk.1.ffn_norm.weight"));
}

TEST_F(ModelTest, NamesTheRowOfAWeightThatIsNotFinite) {
  for (const char* type : {"f32", "f16", "bf16", "q4_0", "q4_1", "q4_k_s", "q6_k"}) {
    const ModelFile file = make_synthetic_model("tiny-llama", type);
    StoredTensor tensor = file.get_tensor("blk.1.ffn_up.weight");
    const SharedBytes original = tensor.read();
    std::vector bytes(original.span.begin(), original.span.end());
    // The last block of row 300.
    const size_t block = get_block_bytes(tensor.type.element);
    std::fill_n(&bytes[bytes.size() / 512 * 301 - block], block, std::byte{0xff});
    tensor.read = [&] { return SharedBytes::from_container(bytes); };
    EXPECT_THAT([&] { compute_rows(replace_tensor(file, tensor)); },
                FailsWith(invalid_model, "'blk.1.ffn_up.weight' holds -nan in row 300"))
        << type;
  }
}

}  // namespace
}  // namespace temper
