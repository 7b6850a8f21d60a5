#include "fuzz/case/fill.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/base/random.h"
#include "runtime/graph/visit_type.h"

namespace temper::fuzz {
namespace {

// Not representable in TF32, and small enough that long sums stay exact in f32.
constexpr double kProbe = 4097;

// Bit patterns without the sign: zero, the extreme subnormals, the extreme normals, infinity, a
// quiet NaN, and a NaN whose payload is lost by truncation. Then boundary values for narrowing,
// squaring and exp.
constexpr uint32_t kSpecialF32[] = {0,          1,          0x007fffff, 0x00800000, 0x7f7fffff,
                                    0x7f800000, 0x7fc00000, 0x7f800001, 0x477fe000, 0x477ff000,
                                    0x33000000, 0x3f808000, 0x5f800000, 0x42b17218};
constexpr uint16_t kSpecialF16[] = {0, 1, 0x03ff, 0x0400, 0x7bff, 0x7c00, 0x7e00, 0x7c01, 0x5c00};
constexpr uint16_t kSpecialBF16[] = {0, 1, 0x007f, 0x0080, 0x7f7f, 0x7f80, 0x7fc0, 0x7f81, 0x5f80};
constexpr uint8_t kSpecialF8[] = {0, 1, 0x03, 0x04, 0x07, 0x08, 0x7b, 0x7c, 0x7e, 0x7f};
constexpr int32_t kSpecialI32[] = {INT32_MIN, INT32_MAX, -1, 65536, 1 << 24 | 1};

double compute_power_of_two(int64_t exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

template <class T>
T convert_to(double value) {
  if constexpr (std::is_same_v<T, int32_t>) {
    return static_cast<int32_t>(std::clamp<double>(value, INT32_MIN, INT32_MAX));
  } else if constexpr (std::is_same_v<T, Boolean>) {
    return {value > 0};
  } else if constexpr (sizeof(T) == 1) {
    // Only a special value is NaN, and f8_e4m3 has nothing else beyond its range.
    constexpr double kMax = std::is_same_v<T, Float8E4M3> ? 448 : 57344;
    const bool is_stored = std::isinf(value) && std::is_same_v<T, Float8E5M2>;
    return from_float<T>(static_cast<float>(is_stored ? value : std::clamp(value, -kMax, kMax)));
  } else {
    return from_float<T>(static_cast<float>(value));
  }
}

// Generates the values of one leaf, in order.
class ValueGenerator {
 public:
  ValueGenerator(Fill fill, ElementType type, Random random) : fill_(fill), random_(random) {
    if (fill == Fill::special)
      special_probability_ = compute_power_of_two(-random_.next_in_range(1, 6));
    if (fill == Fill::wide && random_.next_bool(0.5)) {
      const bool is_narrow = type != ElementType::f32 && type != ElementType::bf16;
      center_exponent_ =
          is_narrow ? random_.next_in_range(-20, 6) : random_.next_in_range(-140, 118);
    }
    if (fill == Fill::large) center_exponent_ = random_.next_in_range(5, 7);
    if (fill == Fill::offset) mean_ = generate_signed_power_of_two(4, 12);
    if (fill == Fill::ties) std::ranges::generate(ties_, [&] { return generate_tie(); });
  }

  Random& get_random() { return random_; }

  double generate_signed_power_of_two(int64_t min_exponent, int64_t max_exponent) {
    const double sign = random_.next_bool(0.5) ? 1 : -1;
    return sign * compute_power_of_two(random_.next_in_range(min_exponent, max_exponent));
  }

  template <class T>
  T generate_value(double scale = 1) {
    const bool is_special = fill_ == Fill::special && random_.next_bool(special_probability_);
    return is_special ? generate_special<T>() : convert_to<T>(generate_ordinary() * scale);
  }

  // Stores what successive calls of generate_value() would return. The fills of large tensors have
  // loops of their own.
  template <class T>
  void generate_values(std::span<std::byte> bytes) {
    const auto store_all = [bytes](auto generate) {
      for (size_t offset = 0; offset < bytes.size(); offset += sizeof(T)) {
        const T value = generate();
        std::memcpy(&bytes[offset], &value, sizeof(T));
      }
    };
    // Unlike a member, a local variable stays in a register across the stores.
    Random random = random_;
    if (fill_ == Fill::normal || fill_ == Fill::outliers) {
      store_all([&] { return convert_to<T>(random.next_normal()); });
    } else if (fill_ == Fill::signs || fill_ == Fill::probe || fill_ == Fill::probe_columns) {
      const std::array signs = {convert_to<T>(1), convert_to<T>(-1)};
      store_all([&] { return random.choose(signs); });
    } else if (fill_ == Fill::integers) {
      std::array<T, 7> integers{};
      for (int value = -3; T & integer : integers) integer = convert_to<T>(value++);
      store_all([&] { return random.choose(integers); });
    } else {
      return store_all([this] { return generate_value<T>(); });
    }
    random_ = random;
  }

 private:
  // Returns a value whose lowest set bit is the first one that bf16, or f16, cannot store.
  double generate_tie() {
    const double half_ulp = random_.next_bool(0.5) ? 0x1p-8 : 0x1p-11;
    const auto odd_multiple = static_cast<double>(2 * random_.next_below(128) + 1);
    return (1 + odd_multiple * half_ulp) * generate_signed_power_of_two(-2, 2);
  }

  double generate_ordinary() {
    switch (fill_) {
      case Fill::normal:
      case Fill::outliers:
      case Fill::masked:
      case Fill::masked_finite:
      case Fill::special: return random_.next_normal();
      case Fill::large: return compute_power_of_two(center_exponent_) * random_.next_normal();
      case Fill::offset: return mean_ + random_.next_normal();
      case Fill::ties: return random_.choose(ties_);
      case Fill::integers: return static_cast<double>(random_.next_in_range(-3, 3));
      case Fill::signs:
      case Fill::probe:
      case Fill::probe_columns: return random_.next_bool(0.5) ? 1 : -1;
      case Fill::wide: {
        const double magnitude =
            compute_power_of_two(center_exponent_ + random_.next_in_range(-8, 8));
        return magnitude * random_.next_normal();
      }
      case Fill::positive: {
        const double magnitude = compute_power_of_two(random_.next_in_range(-4, 3));
        return magnitude * (1 + random_.next_unit());
      }
      case Fill::zeros: break;
    }
    return 0;
  }

  template <class T>
  T generate_special() {
    const auto sign = static_cast<uint32_t>(random_.next_below(2));
    if constexpr (std::is_same_v<T, int32_t>) {
      return random_.choose(kSpecialI32);
    } else if constexpr (std::is_same_v<T, float>) {
      return std::bit_cast<float>(sign << 31 | random_.choose(kSpecialF32));
    } else if constexpr (sizeof(T) == 1) {
      const auto bits = static_cast<uint8_t>(sign << 7 | random_.choose(kSpecialF8));
      return std::is_same_v<T, Boolean> ? convert_to<T>(sign) : T{bits};
    } else {
      const auto& magnitudes = std::is_same_v<T, Float16> ? kSpecialF16 : kSpecialBF16;
      return T{static_cast<uint16_t>(sign << 15 | random_.choose(magnitudes))};
    }
  }

  Fill fill_;
  Random random_;
  double special_probability_ = 0;
  int64_t center_exponent_ = 0;
  double mean_ = 0;
  std::array<double, 3> ties_{};
};

template <class T>
void store_element(reference::Tensor& tensor, int64_t index, const T& value) {
  std::memcpy(tensor.bytes.data() + static_cast<size_t>(index) * sizeof(T), &value, sizeof(T));
}

template <class T>
void store_outliers(reference::Tensor& tensor, int64_t column_count, ValueGenerator& generator) {
  Random& random = generator.get_random();
  for (int outlier = 0; outlier < 2; ++outlier) {
    const double mean = generator.generate_signed_power_of_two(5, 10);
    for (int64_t index = random.next_in_range(0, column_count - 1);
         index < tensor.type.get_element_count(); index += column_count) {
      store_element(tensor, index, convert_to<T>(mean * (1 + random.next_normal() / 8)));
    }
  }
}

// Leaves a window of each row unmasked. It may start late (left padding), and may move by one
// column per row (a causal or sliding-window mask).
template <class T>
void store_mask(reference::Tensor& tensor, int64_t column_count, Fill fill, Random& random) {
  constexpr double kFiniteMasks[] = {-1e4, -1e9, -1e30};
  const double finite_mask = random.choose(
      std::span(kFiniteMasks).first(std::is_same_v<T, Float16> ? 1 : std::size(kFiniteMasks)));
  const T mask =
      convert_to<T>(fill == Fill::masked ? -std::numeric_limits<double>::infinity() : finite_mask);
  const int64_t first = random.next_bool(0.25) ? 0 : random.next_in_range(0, column_count - 1);
  const int64_t last = random.next_in_range(first, column_count - 1);
  const int64_t last_step = random.next_in_range(0, 1);
  const int64_t first_step = random.next_in_range(0, last_step);
  for (int64_t index = 0; index < tensor.type.get_element_count(); ++index) {
    const int64_t row = index / column_count;
    const int64_t column = index % column_count;
    if (column < std::min(first + row * first_step, column_count - 1) ||
        column > last + row * last_step) {
      store_element(tensor, index, mask);
    }
  }
}

template <class T>
void fill_scalars(reference::Tensor& tensor, Fill fill, ValueGenerator& generator) {
  const int64_t count = tensor.type.get_element_count();
  generator.generate_values<T>(tensor.bytes);
  const Extents& shape = tensor.type.shape;
  const int64_t column_count = shape.empty() ? 1 : shape.back();
  if (fill == Fill::outliers) store_outliers<T>(tensor, column_count, generator);
  if (fill == Fill::masked || fill == Fill::masked_finite) {
    store_mask<T>(tensor, column_count, fill, generator.get_random());
  }
  if (fill != Fill::probe && fill != Fill::probe_columns) return;

  // Writes one probe value in each row or column that a dot reduces.
  const bool is_per_column = fill == Fill::probe_columns && shape.size() >= 2;
  const int64_t reduction_length = is_per_column ? shape[shape.size() - 2] : column_count;
  const int64_t stride = is_per_column ? column_count : 1;
  for (int64_t line = 0; line < count / reduction_length; ++line) {
    const int64_t first = line / stride * stride * reduction_length + line % stride;
    store_element(tensor,
                  first + generator.get_random().next_in_range(0, reduction_length - 1) * stride,
                  convert_to<T>(kProbe));
  }
}

// All codes are valid, so they are random bits; the fill determines the scales.
template <class Block>
void fill_blocks(reference::Tensor& tensor, ValueGenerator& generator) {
  constexpr double kScale = 1.0 / (Block::kBlockSize / 32 << Block::kLevelBits);
  for (int64_t index = 0; index < tensor.type.get_element_count() / Block::kBlockSize; ++index) {
    std::array<uint16_t, (sizeof(Block) + 1) / 2> bits{};
    for (uint16_t& pair : bits) pair = static_cast<uint16_t>(generator.get_random().next());
    Block block;
    std::memcpy(&block, bits.data(), sizeof(Block));
    if constexpr (std::is_same_v<decltype(Block::scale), PowerOfTwoScale>) {
      // This scale cannot be 0, so the codes are instead.
      const auto scale = generator.generate_value<float>(kScale);
      if (scale == 0) block = {};
      block.scale = from_float<PowerOfTwoScale>(scale == 0 ? 1 : scale);
    } else {
      block.scale = generator.generate_value<Float16>(kScale);
    }
    if constexpr (Block::kHasMinimum) block.minimum = generator.generate_value<Float16>(kScale);
    store_element(tensor, index, block);
  }
}

}  // namespace

reference::Tensor fill_leaf(const CaseNode& leaf, uint64_t seed) {
  const Attributes attributes = resolve_attributes(leaf);
  const TensorType type{attributes.type, attributes.shape};
  if (leaf.values) return reference::encode(type, *leaf.values);
  // A mutation may have changed the leaf's type or shape.
  if (leaf.data && leaf.data->size() == type.get_size_bytes()) return {type, *leaf.data};

  reference::Tensor tensor{type, std::vector<std::byte>(type.get_size_bytes())};
  if (tensor.bytes.empty()) return tensor;
  ValueGenerator generator(leaf.fill, type.element, Random(seed, leaf.id));
  if (is_scalar(type.element)) {
    visit_scalar(type.element, [&]<class T>(std::type_identity<T>) {
      fill_scalars<T>(tensor, leaf.fill, generator);
    });
  } else {
    visit_quantized(type.element, [&]<class Block>(std::type_identity<Block>) {
      fill_blocks<Block>(tensor, generator);
    });
  }
  return tensor;
}

}  // namespace temper::fuzz
