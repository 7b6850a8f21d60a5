#include "runtime/quantize/quantize.h"

#include <cmath>
#include <map>

#include "runtime/base/error_testing.h"
#include "runtime/base/random.h"
#include "runtime/formats/gguf.h"
#include "runtime/quantize/codec.h"

namespace temper {
namespace {

using enum ElementType;

std::vector<float> make_normal_values(size_t count) {
  Random random(1);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(0.05 * random.next_normal());
  return values;
}

struct Encoding {
  ElementType type;
  InstructionSet set;
};

std::vector<Encoding> list_encodings() {
  std::vector<Encoding> encodings;
  for (const InstructionSet set : get_supported_instruction_sets()) {
    for (const ElementType type : get_weight_types()) encodings.push_back({type, set});
  }
  return encodings;
}

std::vector<float> round_trip(const Encoding& encoding, std::vector<float> values) {
  const auto [type, set] = encoding;
  std::vector<std::byte> bytes(TensorType{type, {std::ssize(values)}}.get_size_bytes(),
                               std::byte{0xff});
  EXPECT_TRUE(WeightEncoder(type, set).encode(values, bytes.data()));
  decode_weights(type, bytes.data(), values);
  return values;
}

double compute_relative_error(const Encoding& encoding, const std::vector<float>& values) {
  const std::vector<float> decoded = round_trip(encoding, values);
  double error = 0;
  double energy = 0;
  for (size_t index = 0; index < values.size(); ++index) {
    error += std::pow(decoded[index] - values[index], 2);
    energy += std::pow(values[index], 2);
  }
  return std::sqrt(error / energy);
}

ModelFile make_small_model(const std::vector<float>& values = make_normal_values(2048)) {
  Metadata metadata("small");
  metadata.set("general.architecture", std::string("llama"));
  metadata.set("llama.block_count", 2U);
  metadata.set("split.count", uint16_t{1});
  ModelFile model(ModelFormat::gguf, metadata);
  const auto read = [values] { return SharedBytes::from_container(values); };
  for (const char* name : {"token_embd.weight", "blk.0.attn_q.weight", "blk.0.attn_v.weight",
                           "blk.1.attn_q.weight", "blk.1.attn_v.weight", "v.blk.0.attn_q.weight"}) {
    model.add_tensor({name, {f32, {8, 256}}, read});
  }
  model.add_tensor({"output_norm.weight", {f32, {2048}}, read});
  return model;
}

TEST(EncoderTest, BeatsTheBestFixedGridOfItsWidth) {
  // The relative RMS error of the best uniform quantizer for a normal variable (Max, 1960).
  const std::map<ElementType, double> bounds = {
      {q2_k, 0.345},
      {q3_k, 0.193},
      {q4_0, 0.107},
      {q4_1, 0.107},
      {q4_k, 0.107},
      {q5_0, 0.059},
      {q5_1, 0.059},
      {q5_k, 0.059},
      {q6_k, 0.032},
      {q8_0, 0.0094},
      {iq4_nl, 0.085},
      {iq4_xs, 0.085},
      // A power-of-two scale and two codes for zero cost more than a fixed grid does.
      {mxfp4, 0.12}};
  for (const Encoding encoding : list_encodings()) {
    const auto [type, set] = encoding;
    const double bound = is_float(type) ? 0x1p-8 : bounds.at(type);
    EXPECT_LT(compute_relative_error(encoding, make_normal_values(4096)), bound)
        << get_name(type) << " on " << get_name(set);
  }
}

TEST(EncoderTest, HandlesConstantSparseTinyAndHugeBlocks) {
  std::vector<float> spike(256);
  spike[100] = -3;
  for (const Encoding encoding : list_encodings()) {
    const auto [type, set] = encoding;
    SCOPED_TRACE(fmt::format("{} on {}", get_name(type), get_name(set)));
    EXPECT_THAT(round_trip(encoding, std::vector<float>(256)), testing::Each(0));
    EXPECT_THAT(round_trip(encoding, std::vector<float>(256, 1e-40F)),
                testing::Each(testing::FloatNear(0, 1e-39F)));
    // mxfp4 has 0.75 nearest to 0.7. IQ4 has no zero, so a spike's 31 neighbours are 1/127 of it.
    const double bound = type == mxfp4 ? 0.072 : type == iq4_nl || type == iq4_xs ? 0.044 : 0.01;
    for (const auto& values :
         {std::vector<float>(256, 0.7F), std::vector<float>(256, -0.7F), spike}) {
      EXPECT_LT(compute_relative_error(encoding, values), bound);
    }
    std::vector<std::byte> bytes(1024);
    std::vector<float> huge(256, 9e8F);
    huge[0] = -9e8F;
    EXPECT_EQ(WeightEncoder(type, set).encode(huge, bytes.data()),
              type == f32 || type == bf16 || type == mxfp4);
  }
}

TEST(EncoderTest, EncodesABlockAlikeInAnyLane) {
  for (const Encoding encoding : list_encodings()) {
    const int64_t length = get_block_size(encoding.type);
    const std::vector<float> values = make_normal_values(19 * length);
    const std::vector<float> batched = round_trip(encoding, values);
    for (int64_t first = 0; first < std::ssize(values); first += length) {
      EXPECT_THAT(round_trip(encoding, {values.begin() + first, values.begin() + first + length}),
                  testing::ElementsAreArray(&batched[first], length));
    }
  }
}

TEST(EncoderTest, GivesEachBlockOfARowItsOwnColumnsImportance) {
  for (const auto [type, set] : list_encodings()) {
    const size_t length = get_block_size(type);
    const size_t size = get_block_bytes(type);
    const std::vector<float> values = make_normal_values(length * 19 * 3);
    std::vector<float> importance = make_normal_values(3 * length);
    for (float& column : importance) column = std::exp(40 * column);
    const WeightEncoder encoder(type, set);
    std::vector<std::byte> batched(size * 19 * 3);
    ASSERT_TRUE(encoder.encode(values, batched.data(), importance));
    std::vector<std::byte> individual(batched.size());
    for (size_t block = 0; block < individual.size() / size; ++block) {
      ASSERT_TRUE(encoder.encode({&values[block * length], length}, &individual[block * size],
                                 {&importance[block % 3 * length], length}));
    }
    EXPECT_TRUE(batched == individual) << get_name(type) << " on " << get_name(set);
  }
}

TEST(MixTest, GivesTheUsualTypes) {
  const MixContext model = {.layer_count = 32, .query_heads_per_key = 4, .tied_output = false};
  const std::tuple<const char*, const char*, int64_t, ElementType> cases[] = {
      {"Q4_K_M", "blk.0.attn_v.weight", 256, q6_k},
      {"q4_k", "blk.4.ffn_down.weight", 256, q4_k},
      {"q4_k_m", "blk.6.ffn_down.weight", 256, q6_k},
      {"q4_k_m", "blk.0.attn_q.weight", 576, q5_0},
      {"q4_k_m", "blk.0.attn_q.weight", 100, f16},
      {"q4_k_s", "blk.3.attn_v.weight", 256, q5_k},
      {"q3_k_l", "blk.9.attn_output.weight", 256, q5_k},
      {"q2_k", "blk.9.attn_v.weight", 256, q4_k},
      {"q4_0", "output.weight", 256, q6_k},
      {"q4_0", "token_embd.weight", 256, q4_0},
      {"f16", "position_embd.weight", 256, f32}};
  for (const auto& [mix, tensor, columns, type] : cases) {
    EXPECT_EQ(find_mix(mix).choose_type(tensor, {8, columns}, model), type) << mix << " " << tensor;
  }
  EXPECT_THAT([] { find_mix("q9"); }, FailsWith(ErrorCode::invalid_argument, "q4_k_m"));
}

TEST(QuantizeTest, WritesTheSameFileWithAnyNumberOfThreads) {
  const TemporaryDirectory directory;
  ModelFile model = make_small_model();
  model.add_tensor({"output.weight", {f32, {64, 256}}, [] {
                      return SharedBytes::from_container(make_normal_values(16'384));
                    }});
  for (const size_t thread_count : {1, 3}) {
    ThreadPool pool(thread_count);
    write_gguf(directory / std::to_string(thread_count), quantize(model, find_mix("q4_k_m"), pool));
  }
  EXPECT_TRUE(read_file(directory / "1") == read_file(directory / "3"));
  const ModelFile written = open_model_file(directory / "1");
  EXPECT_EQ(written.get_tensor("blk.0.attn_q.weight").type.element, q4_k);
  EXPECT_EQ(written.get_tensor("v.blk.0.attn_q.weight").type.element, f32);
  EXPECT_EQ(written.get_metadata().get<int64_t>("general.file_type"), 15);
  EXPECT_FALSE(written.get_metadata().contains("split.count"));
}

TEST(QuantizeTest, WritesATensorOfSeveralRowBlocks) {
  const TemporaryDirectory directory;
  const TensorType type = {q8_0, {2501, 1024}};
  const std::vector<float> values = make_normal_values(type.get_element_count());
  ModelFile model = make_small_model();
  model.add_tensor(
      {"output.weight", {f32, type.shape}, [&] { return SharedBytes::from_container(values); }});
  std::string expected(type.get_size_bytes(), '\0');
  ASSERT_TRUE(WeightEncoder(q8_0).encode(values, reinterpret_cast<std::byte*>(expected.data())));

  ThreadPool pool(2);
  const ModelFile result = quantize(model, find_mix("q8_0"), pool);
  write_gguf(directory / "out", result);
  EXPECT_TRUE(result.get_tensor("output.weight").read().as_text() == expected);
  EXPECT_TRUE(open_model_file(directory / "out").get_tensor("output.weight").read().as_text() ==
              expected);
}

TEST(QuantizeTest, NamesACorruptedTensor) {
  std::vector<float> values(2048);
  values[600] = NAN;
  ThreadPool pool(1);
  EXPECT_THAT(
      [&] { quantize(make_small_model(values), find_mix("q8_0"), pool).get_tensors()[0].read(); },
      FailsWith(ErrorCode::invalid_model, "'token_embd.weight' holds nan in row 2"));
  values[600] = -1e8;
  for (const char* type : {"f16", "q4_0", "q6_k"}) {
    values[600] *= 10;
    EXPECT_THAT(
        [&] { quantize(make_small_model(values), find_mix(type), pool).get_tensors()[0].read(); },
        FailsWith(ErrorCode::invalid_model, "in row 2, which is too large"));
  }
}

TEST(QuantizeTest, AdaptiveFillsItsBudgetWhereItMatters) {
  ThreadPool pool(1);
  const ModelFile model = make_small_model();
  const auto quantize_within = [&](uint64_t size) {
    return quantize_adaptively(
        model, [size](const ModelFile& candidate) { return compute_gguf_size(candidate) <= size; },
        pool);
  };
  const uint64_t size = compute_gguf_size(quantize(model, find_mix("q4_k_m"), pool));
  const ModelFile result = quantize_within(size);
  EXPECT_LE(compute_gguf_size(result), size);
  EXPECT_GT(compute_gguf_size(result), size - 256);
  EXPECT_GT(result.get_tensor("blk.0.attn_v.weight").type.get_size_bytes(),
            result.get_tensor("blk.0.attn_q.weight").type.get_size_bytes());
  EXPECT_EQ(quantize_within(UINT64_MAX).get_tensor("blk.0.attn_q.weight").type.element, f16);
  EXPECT_THAT([&] { quantize_within(100); },
              FailsWith(ErrorCode::invalid_argument, "smallest formats"));
}

}  // namespace
}  // namespace temper
