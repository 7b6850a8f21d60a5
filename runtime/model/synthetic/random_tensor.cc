#include "runtime/model/synthetic/random_tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

#include "runtime/graph/visit_type.h"

namespace temper {
namespace {

constexpr int64_t kSeedValueCount = int64_t{1} << 17;
constexpr int64_t kChunkValueCount = 256;

template <class Block>
Block make_random_block(double deviation, Random& random) {
  std::array<uint8_t, sizeof(Block)> bits;
  for (uint8_t& byte : bits) byte = static_cast<uint8_t>(random.next());
  auto block = std::bit_cast<Block>(bits);

  // Each value is scale * steps + minimum * shift.
  std::array<double, Block::kBlockSize> steps{};
  std::array<double, Block::kBlockSize> shifts{};
  double step_sum = 0;
  double shift_sum = 0;
  for (int index = 0; index < Block::kBlockSize; ++index) {
    const int group = index / Block::kGroupSize;
    const int code = block.get_codes(index / 4) >> (index % 4 * 8) & 0xff;
    step_sum += steps[index] = block.get_group_scale(group) * Block::get_level(code);
    if constexpr (Block::kHasMinimum) shift_sum += shifts[index] = block.get_group_minimum(group);
  }
  const double centring = shift_sum == 0 ? 0 : -step_sum / shift_sum;
  double squares = 1;
  for (int index = 0; index < Block::kBlockSize; ++index) {
    const double value = steps[index] + centring * shifts[index];
    squares += value * value;
  }
  // Codes are not symmetric about their bias; a random sign keeps the mean at zero.
  const double scale =
      (random.next_bool(0.5) ? 1 : -1) * deviation / std::sqrt(squares / Block::kBlockSize);
  // A power-of-two scale is rounded down, so this factor makes it the nearest.
  using Scale = decltype(Block::scale);
  constexpr double kFactor = std::is_same_v<Scale, PowerOfTwoScale> ? std::numbers::sqrt2 : 1;
  block.scale = from_float<Scale>(static_cast<float>(scale * kFactor));
  if constexpr (Block::kHasMinimum) {
    block.minimum = from_float<Float16>(static_cast<float>(scale * centring));
  }
  return block;
}

template <class Make>
void fill_with(std::span<std::byte> bytes, const Make& make) {
  for (size_t offset = 0; offset < bytes.size(); offset += sizeof(make())) {
    const auto item = make();
    std::memcpy(&bytes[offset], &item, sizeof(item));
  }
}

void fill_random(std::span<std::byte> bytes, ElementType type, NormalDistribution distribution,
                 Random& random) {
  if (is_float(type)) {
    visit_float(type, [&]<class T>(std::type_identity<T>) {
      fill_with(bytes, [&] {
        return from_float<T>(
            static_cast<float>(distribution.mean + distribution.deviation * random.next_normal()));
      });
    });
  } else {
    visit_quantized(type, [&]<class Block>(std::type_identity<Block>) {
      fill_with(bytes, [&] { return make_random_block<Block>(distribution.deviation, random); });
    });
  }
}

}  // namespace

SharedBytes make_random_tensor(const TensorType& type, NormalDistribution distribution,
                               Random random) {
  const auto storage = std::make_shared_for_overwrite<uint64_t[]>(type.get_size_bytes() / 8 + 1);
  const std::span bytes(reinterpret_cast<std::byte*>(storage.get()), type.get_size_bytes());
  const size_t block_size = get_block_bytes(type.element);
  const size_t seed_block_count =
      std::min(type.get_element_count(), kSeedValueCount) / get_block_size(type.element);
  const size_t chunk_block_count = kChunkValueCount / get_block_size(type.element);

  fill_random(bytes.first(seed_block_count * block_size), type.element, distribution, random);
  for (size_t offset = seed_block_count * block_size; offset < bytes.size();
       offset += chunk_block_count * block_size) {
    std::memcpy(&bytes[offset],
                &bytes[random.next_below(seed_block_count - chunk_block_count) * block_size],
                std::min(chunk_block_count * block_size, bytes.size() - offset));
  }
  return {bytes, storage};
}

}  // namespace temper
