#include "runtime/gpu/sim/tensor_core.h"

#include <gtest/gtest.h>

#include <bit>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

#include "runtime/base/float16.h"

namespace temper::gpu::sim {
namespace {

using kernels::MmaId;

struct Coordinate {
  int row;
  int column;
};

// One instruction, with the coordinates of value i of lane 4g + t as the PTX manual states them.
// The simulator uses CUTLASS's strides instead, and the kernels use word offsets.
struct Shape {
  MmaId id;
  int depth;
  int values_per_word;
  int left_value_count;
  int right_value_count;
  int accumulator_count;
  Coordinate (*left)(int g, int t, int i);   // Row and k.
  Coordinate (*right)(int g, int t, int i);  // Column and k.
  Coordinate (*sum)(int g, int t, int i);
};

Coordinate get_pair_coordinate(int g, int t, int i) { return {i < 2 ? g : g + 8, t * 2 + (i & 1)}; }
Coordinate get_int8_coordinate(int g, int t, int i) { return {i < 4 ? g : g + 8, t * 4 + (i & 3)}; }
Coordinate get_k16_left_coordinate(int g, int t, int i) {
  return {i % 4 < 2 ? g : g + 8, t * 2 + (i & 1) + (i < 4 ? 0 : 8)};
}
Coordinate get_k16_right_coordinate(int g, int t, int i) {
  return {g, t * 2 + (i & 1) + (i < 2 ? 0 : 8)};
}
Coordinate get_tf32_left_coordinate(int g, int t, int i) {
  return {i % 2 == 0 ? g : g + 8, i < 2 ? t : t + 4};
}
Coordinate get_tf32_right_coordinate(int g, int t, int i) { return {g, i == 0 ? t : t + 4}; }
// The four products of Volta's instruction are stacked along the diagonal.
Coordinate get_volta_operand_coordinate(int g, int t, int i) {
  return {g % 4 * 8 + t + (g < 4 ? 0 : 4), i};
}
Coordinate get_volta_accumulator_coordinate(int g, int t, int i) {
  return {g % 4 * 8 + (t & 1) + (i & 2) + (g < 4 ? 0 : 4), g % 4 * 8 + (i & 4) + (t & 2) + (i & 1)};
}

constexpr Shape kVolta{MmaId::m8n8k4_f16,
                       4,
                       2,
                       4,
                       4,
                       8,
                       get_volta_operand_coordinate,
                       get_volta_operand_coordinate,
                       get_volta_accumulator_coordinate};
constexpr Shape kTuring{MmaId::m16n8k8_f16, 8, 2, 4, 2, 4, get_pair_coordinate, get_pair_coordinate,
                        get_pair_coordinate};
constexpr Shape kF16{
    MmaId::m16n8k16_f16, 16, 2, 8, 4, 4, get_k16_left_coordinate, get_k16_right_coordinate,
    get_pair_coordinate};
constexpr Shape kBf16{
    MmaId::m16n8k16_bf16, 16, 2, 8, 4, 4, get_k16_left_coordinate, get_k16_right_coordinate,
    get_pair_coordinate};
constexpr Shape kTf32{
    MmaId::m16n8k8_tf32, 8, 1, 4, 2, 4, get_tf32_left_coordinate, get_tf32_right_coordinate,
    get_pair_coordinate};
constexpr Shape kTuringInt8{
    MmaId::m8n8k16_s8,  16, 4, 4, 4, 2, get_int8_coordinate, get_int8_coordinate,
    get_pair_coordinate};
constexpr Shape kAmpereInt8{
    MmaId::m16n8k16_s8, 16, 4, 8, 4, 4, get_int8_coordinate, get_int8_coordinate,
    get_pair_coordinate};

uint32_t encode_value(const Shape& shape, float value) {
  if (shape.values_per_word == 4) return static_cast<uint8_t>(static_cast<int>(value));
  if (shape.values_per_word == 1) return std::bit_cast<uint32_t>(value);
  return shape.id == MmaId::m16n8k16_bf16 ? from_float<BFloat16>(value).bits
                                          : from_float<Float16>(value).bits;
}

// Runs one instruction on the matrices left(coordinate) and right(coordinate) with accumulators set
// to `start`, and calls callback(coordinate, result) for each output.
template <class Left, class Right, class Callback>
void run_instruction(const Shape& shape, Capability capability, Left left, Right right, float start,
                     Callback callback) {
  struct Registers {
    uint32_t left[4];
    uint32_t right[2];
    float floats[8];
    int32_t integers[8];
  } registers[32] = {};
  Fragments lanes[32];
  const bool has_integer_accumulators = shape.values_per_word == 4;
  for (int lane = 0; lane < 32; ++lane) {
    Registers& lane_registers = registers[lane];
    const auto store_value = [&](uint32_t* words, int i, float value) {
      words[i / shape.values_per_word] |=
          encode_value(shape, value) << i % shape.values_per_word * (32 / shape.values_per_word);
    };
    for (int i = 0; i < shape.left_value_count; ++i)
      store_value(lane_registers.left, i, left(shape.left(lane / 4, lane % 4, i)));
    for (int i = 0; i < shape.right_value_count; ++i)
      store_value(lane_registers.right, i, right(shape.right(lane / 4, lane % 4, i)));
    for (float& sum : lane_registers.floats) sum = start;
    lanes[lane] = {lane_registers.left, lane_registers.right,
                   has_integer_accumulators ? static_cast<void*>(lane_registers.integers)
                                            : lane_registers.floats};
  }
  run_mma(shape.id, capability, lanes);
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < shape.accumulator_count; ++i) {
      callback(shape.sum(lane / 4, lane % 4, i),
               has_integer_accumulators ? static_cast<float>(registers[lane].integers[i])
                                        : registers[lane].floats[i]);
    }
  }
}

TEST(TensorCore, FragmentLayoutsMatchThePtxManual) {
  const auto left = [](Coordinate coordinate) {
    return static_cast<float>(
        (coordinate.row * 7 + coordinate.column * coordinate.column * 3) % 61 - 30);
  };
  const auto right = [](Coordinate coordinate) {
    return static_cast<float>((coordinate.row * coordinate.row * 5 + coordinate.column * 11) % 53 -
                              26);
  };
  for (const Shape& shape : {kVolta, kTuring, kF16, kBf16, kTf32, kTuringInt8, kAmpereInt8}) {
    run_instruction(shape, {8, 0}, left, right, 0, [&](Coordinate coordinate, float result) {
      float expected = 0;
      for (int k = 0; k < shape.depth; ++k)
        expected += left({coordinate.row, k}) * right({coordinate.column, k});
      EXPECT_EQ(result, expected) << "shape " << static_cast<int>(shape.id);
    });
  }
}

TEST(TensorCore, TruncatesWhereIeeeWouldRound) {
  const TensorCore tensor_core({8, 0}, OperandFormat::bf16);
  const TensorCore::Term left[] = {tensor_core.decode(1.5F)};
  const TensorCore::Term right[] = {tensor_core.decode(0x1p-24F)};
  EXPECT_EQ(tensor_core.dot(left, right, 1), 1);
  EXPECT_GT(1 + 1.5F * 0x1p-24F, 1);
}

struct SampleSet {
  const char* file;
  Capability capability;
  const Shape* shape;
};

constexpr SampleSet kSampleSets[] = {
    {"v100-fp16", {7, 0}, &kVolta}, {"a100-fp16", {8, 0}, &kF16},  {"a100-bf16", {8, 0}, &kBf16},
    {"a100-tf32", {8, 0}, &kTf32},  {"ada-fp16", {8, 9}, &kF16},   {"ada-bf16", {8, 9}, &kBf16},
    {"ada-tf32", {8, 9}, &kTf32},   {"h100-fp16", {9, 0}, &kF16},  {"h100-bf16", {9, 0}, &kBf16},
    {"h100-tf32", {9, 0}, &kTf32},  {"b200-fp16", {10, 0}, &kF16}, {"b200-bf16", {10, 0}, &kBf16},
    {"b200-tf32", {10, 0}, &kTf32}};

// Returns whether the instruction reproduces `line`, which is "a1..ak b1..bk c d" in hexadecimal.
// Operands are padded with zeros.
bool matches_sample(const SampleSet& set, const std::string& line) {
  std::vector<float> values;
  std::istringstream words(line);
  for (uint32_t bits = 0; words >> std::hex >> bits;) values.push_back(std::bit_cast<float>(bits));
  const auto depth = static_cast<int>(values.size() / 2 - 1);
  const auto make_operand = [&](int first) {
    return [&, first](Coordinate coordinate) {
      return coordinate.row == 0 && coordinate.column < depth ? values[first + coordinate.column]
                                                              : 0;
    };
  };
  bool is_equal = false;
  run_instruction(*set.shape, set.capability, make_operand(0), make_operand(depth),
                  values[values.size() - 2], [&](Coordinate coordinate, float result) {
                    if (coordinate.row == 0 && coordinate.column == 0)
                      is_equal =
                          std::bit_cast<uint32_t>(result) == std::bit_cast<uint32_t>(values.back());
                  });
  return is_equal;
}

TEST(TensorCore, ReproducesHardwareSamplesBitForBit) {
  const char* data_directory = std::getenv("TEMPER_TEST_DATA");
  if (data_directory == nullptr) GTEST_SKIP() << "TEMPER_TEST_DATA is not set";
  for (const SampleSet& set : kSampleSets) {
    std::ifstream file(std::string(data_directory) + "/tensor-cores/" + set.file + ".txt");
    int match_count = 0;
    int sample_count = 0;
    for (std::string line; std::getline(file, line); ++sample_count)
      match_count += matches_sample(set, line) ? 1 : 0;
    EXPECT_GE(sample_count, 2000) << set.file;
    EXPECT_EQ(match_count, sample_count) << set.file;
  }
}

}  // namespace
}  // namespace temper::gpu::sim
