#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "runtime/cpu/testing.h"

namespace temper::cpu {
namespace {

using enum ElementType;

using Attention = KernelTest;
TEMPER_TEST_EVERY_INSTRUCTION_SET(Attention);

// Appends (sequence, first, end) for `token_count` consecutive tokens, starting at `position`.
void append_causal_ranges(std::vector<double>& ranges, int sequence, int position, int token_count,
                          int window) {
  for (int end = position + 1; end <= position + token_count; ++end) {
    for (const int value : {sequence, std::max(0, end - window), end}) ranges.push_back(value);
  }
}

// Two sequences, which list the same pages in opposite orders.
Tensor make_page_tables(int page_count) {
  std::vector<double> entries(size_t{2} * page_count);
  for (int entry = 0; entry < 2 * page_count; ++entry) {
    entries[entry] = entry < page_count ? entry : 2 * page_count - 1 - entry;
  }
  return reference::encode({i32, {2, page_count}}, entries);
}

TEST_P(Attention, MixedBatchesInEveryCacheType) {
  std::vector<double> ranges;
  append_causal_ranges(ranges, 0, 0, 21, 1000);
  append_causal_ranges(ranges, 1, 60, 37, 50);
  append_causal_ranges(ranges, 0, 103, 1, 1000);
  append_causal_ranges(ranges, 1, 5, 2, 1000);
  const int64_t token_count = std::ssize(ranges) / 3;
  for (const ElementType type : {f32, f16, bf16, q8_0}) {
    for (const auto& [group, head_dim] : {std::pair{1, 64}, {2, 288}, {3, 43}, {4, 32}, {7, 5}}) {
      if (head_dim % get_block_size(type) != 0) continue;
      const Extents cache{15, 2, 7, head_dim};
      check_op(Op::attention,
               {make_normal_tensor(f32, {token_count, int64_t{2} * group, head_dim}),
                make_normal_tensor(type, cache), make_normal_tensor(type, cache),
                make_page_tables(15), make_i32_tensor({token_count, 3}, ranges)},
               {.scale = group == 3 ? -1.0F : 0.25F});
    }
  }
}

TEST_P(Attention, SplitsLongRangesOfFewTokens) {
  const Extents cache{70, 1, 16, 64};
  for (const int64_t group : {1, 2, 4, 6}) {
    check_op(Op::attention,
             {make_normal_tensor(f32, {3, group, 64}), make_normal_tensor(f16, cache),
              make_normal_tensor(f16, cache), make_page_tables(70),
              make_i32_tensor({3, 3}, {0, 0, 1120, 1, 333, 900, 1, 4, 5})},
             {.scale = 0.5F});
    EXPECT_EQ(kernel_.name, "cpu_attention_split");
  }
}

// With one thread a task has more heads than kMaxQueryGroups; with three, the last task has fewer
// heads.
TEST_P(Attention, DecodesManyKvHeadsInOneTask) {
  const Extents cache{17, 11, 32, 32};
  for (const int64_t group : {1, 6}) {
    check_op(Op::attention,
             {make_normal_tensor(f32, {2, 11 * group, 32}), make_normal_tensor(f16, cache),
              make_normal_tensor(f16, cache), make_page_tables(17),
              make_i32_tensor({2, 3}, {0, 0, 544, 1, 45, 130})},
             {.scale = 0.5F});
  }
}

TEST_P(Attention, EmptyRangesGiveZerosAndInvalidRangesGiveNan) {
  const Tensor ranges = make_i32_tensor(
      {8, 3}, {0, 3, 3, 9, 5, 2, 2, 0, 1, -1, 0, 1, 0, -1, 2, 0, 0, 9, 1, 0, 5, 1, 0, 4});
  for (const int64_t page_count : {0, 2}) {
    const Tensor cache = make_normal_tensor(f32, {page_count, 1, 4, 8});
    check_op(Op::attention, {make_normal_tensor(f32, {8, 2, 8}), cache, cache,
                             make_i32_tensor({2, 2}, {0, 1, 1, 2}), ranges});
  }
}

TEST_P(Attention, IgnoresCacheContentsOutsideRange) {
  constexpr int64_t kHeadDim = 32;
  constexpr int64_t kValidPositionCount = 13;
  std::vector<double> ranges;
  append_causal_ranges(ranges, 0, 0, 16, 1000);
  const Tensor queries = make_normal_tensor(f32, {16, 4, kHeadDim});
  Tensor cache = make_normal_tensor(f32, {1, 1, 20, kHeadDim});
  const auto attend = [&] {
    Tensor output = check_op(Op::attention, {queries, cache, cache, make_page_tables(1),
                                             make_i32_tensor({16, 3}, ranges)});
    output.bytes.resize(kValidPositionCount * 4 * kHeadDim * sizeof(float));
    return output.bytes;
  };
  const std::vector<std::byte> before = attend();
  std::fill(cache.bytes.begin() + kValidPositionCount * kHeadDim * sizeof(float), cache.bytes.end(),
            std::byte{0xff});
  EXPECT_TRUE(attend() == before);
}

TEST_P(Attention, SpecialValues) {
  std::vector<double> ranges;
  append_causal_ranges(ranges, 0, 0, 120, 9);
  const Extents cache{8, 1, 16, 16};
  for (const int64_t token_count : {120, 2}) {
    ranges.resize(3 * token_count);
    check_op(Op::attention, {make_special_value_tensor(f32, {token_count, 4, 16}, 0.005),
                             make_special_value_tensor(f32, cache, 0.005),
                             make_special_value_tensor(f32, cache, 0.005), make_page_tables(8),
                             make_i32_tensor({token_count, 3}, ranges)});
  }
}

// Returns the rows `tokens` of `tensor`, in that order.
Tensor select_tokens(const Tensor& tensor, std::span<const int64_t> tokens) {
  Tensor selected{tensor.type};
  selected.type.shape[0] = std::ssize(tokens);
  const int64_t token_bytes = std::ssize(tensor.bytes) / tensor.type.shape[0];
  for (const int64_t token : tokens) {
    const auto first = tensor.bytes.begin() + token * token_bytes;
    selected.bytes.insert(selected.bytes.end(), first, first + token_bytes);
  }
  return selected;
}

// Returns the bits of each f32 value of `tensor`, with one pattern for all NaNs.
std::vector<uint32_t> get_value_bits(const Tensor& tensor) {
  std::vector<uint32_t> bits;
  for (const double value : reference::decode(tensor)) {
    bits.push_back(std::isnan(value) ? UINT32_MAX
                                     : std::bit_cast<uint32_t>(static_cast<float>(value)));
  }
  return bits;
}

// A prefill, which runs by panels, against subsets of its tokens, which mostly run by rows.
TEST_P(Attention, GivesATokenTheSameBitsInAnyBatch) {
  constexpr int kTokenCount = 45;
  for (int iteration = 0; iteration < 48; ++iteration) {
    const ElementType type = std::array{f32, f16, bf16, q8_0}[iteration % 4];
    const int64_t head_dim = type == q8_0
                                 ? random_.choose(std::array{32, 64, 96})
                                 : random_.choose(std::array{3, 6, 8, 20, 40, 64, 80, 128});
    const int64_t kv_head_count = random_.next_in_range(1, 2);
    const int64_t head_count = kv_head_count * random_.next_in_range(1, 7);
    const int page_size = random_.choose(std::array{5, 16, 32});
    const int position = random_.choose(std::array{0, 230, 490});
    const int page_count = (position + kTokenCount) / page_size + 1;
    std::vector<double> range_values;
    append_causal_ranges(range_values, 1, position, kTokenCount,
                         random_.choose(std::array{7, 40, 300, 1000}));

    // Sharp softmaxes over tiny values underflow to zeros of either sign.
    const bool has_underflow = iteration % 3 == 1;
    const double special_fraction = iteration % 3 == 2 ? 0.0003 : 0;
    const Extents shape{page_count, kv_head_count, page_size, head_dim};
    const Tensor keys = make_special_value_tensor(type, shape, special_fraction);
    const Tensor values = has_underflow ? make_normal_tensor(type, shape, 1e-45)
                                        : make_special_value_tensor(type, shape, special_fraction);
    const Tensor queries = make_normal_tensor(f32, {kTokenCount, head_count, head_dim});
    const Tensor ranges = make_i32_tensor({kTokenCount, 3}, range_values);
    const auto attend = [&](std::span<const int64_t> tokens) {
      return run_unchecked(Op::attention,
                           {select_tokens(queries, tokens), keys, values,
                            make_page_tables(page_count), select_tokens(ranges, tokens)},
                           {.scale = has_underflow ? 1.0F : 0.125F});
    };

    std::vector<int64_t> all_tokens(kTokenCount);
    std::iota(all_tokens.begin(), all_tokens.end(), 0);
    const Tensor prefill = attend(all_tokens);
    const std::vector<int64_t> subsets[] = {{0},
                                            {44},
                                            {21, 22, 23},
                                            {40, 3, 26, 25, 9, 33, 17, 1},
                                            {all_tokens.begin() + 5, all_tokens.end() - 2}};
    for (const std::vector<int64_t>& tokens : subsets) {
      EXPECT_TRUE(get_value_bits(attend(tokens)) == get_value_bits(select_tokens(prefill, tokens)))
          << "iteration " << iteration << ", cache " << to_string(keys.type) << ", "
          << tokens.size() << " tokens";
    }
  }
}

// More splits than one parallel loop takes, so a token's splits are merged across loops.
TEST_P(Attention, MergesSplitsAcrossLoops) {
  const Extents cache{300, 1, 32, 8};
  check_op(Op::attention, {make_normal_tensor(f32, {2, 2, 8}), make_normal_tensor(f16, cache),
                           make_normal_tensor(f16, cache), make_page_tables(300),
                           make_i32_tensor({2, 3}, {0, 0, 9600, 1, 100, 9000})});
}

// Token groups shrink to one panel, and each KV head of a split becomes a task.
TEST_P(Attention, DividesWorkAmongManyThreads) {
  set_thread_count(64);
  std::vector<double> ranges;
  append_causal_ranges(ranges, 0, 250, 30, 1000);
  append_causal_ranges(ranges, 1, 630, 1, 1000);
  const Extents cache{20, 3, 32, 16};
  check_op(Op::attention, {make_normal_tensor(f32, {31, 12, 16}), make_normal_tensor(f16, cache),
                           make_normal_tensor(f16, cache), make_page_tables(20),
                           make_i32_tensor({31, 3}, ranges)});
}

}  // namespace
}  // namespace temper::cpu
