#include <bit>
#include <cmath>

#include "reference/blocks.h"
#include "reference/scalars.h"
#include "reference/testing.h"

namespace temper::reference {
namespace {

using enum ElementType;
using Convert = float (*)(float);

const KernelInfo kTf32{.precision = Precision::tf32, .uses_tensor_cores = true};
const KernelInfo kTf32x3{.precision = Precision::tf32x3, .uses_tensor_cores = true};

float keep_unchanged(float x) { return x; }
float truncate_to_tf32(float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & ~0x1fffU);
}
float round_to_tf32(float x) {
  return truncate_to_tf32(std::bit_cast<float>(std::bit_cast<uint32_t>(x) + 0x1000));
}
float to_bf16(float x) { return static_cast<float>(round_to(bf16, x)); }

struct Vectors {
  Floats a;
  Floats b;

  OperationTestCase make_dot_case(const KernelInfo& kernel = {}, ElementType type = f32) const {
    const Extents shape{std::ssize(a)};
    return {Op::dot, {make_tensor(shape, a, type), make_tensor(shape, b, type)}, {}, kernel};
  }
  Floats get_products(Convert convert = keep_unchanged) const {
    Floats terms(a.size());
    for (size_t k = 0; k < a.size(); ++k) terms[k] = convert(a[k]) * convert(b[k]);
    return terms;
  }
  Floats get_split_products(Convert convert) const {
    Floats terms;
    for (size_t k = 0; k < a.size(); ++k) {
      const float high_a = convert(a[k]);
      const float high_b = convert(b[k]);
      terms.insert(terms.end(), {convert(a[k] - high_a) * high_b, high_a * convert(b[k] - high_b),
                                 high_a * high_b});
    }
    return terms;
  }
};

// Simulates the least accurate tensor cores: blocks of four terms, with no extra bits.
float sum_on_tensor_cores(const Floats& terms) {
  const auto truncate_bits = [](double x, int exponent) {
    return std::ldexp(std::trunc(std::ldexp(x, 23 - exponent)), exponent - 23);
  };
  const auto get_exponent = [](double x) { return std::ilogb(std::max(std::abs(x), 0x1p-126)); };
  double total = 0;
  for (size_t first = 0; first < terms.size(); first += 4) {
    const auto block = std::span(terms).subspan(first, std::min<size_t>(4, terms.size() - first));
    int exponent = get_exponent(total);
    for (const float term : block) exponent = std::max(exponent, get_exponent(term));
    total = truncate_bits(total, exponent);
    for (const float term : block) total += truncate_bits(term, exponent);
    total = truncate_bits(total, get_exponent(total));
  }
  return static_cast<float>(total);
}

float sum_in_f16(const Floats& terms) {
  double total = 0;
  for (const float term : terms) total = round_to(f16, total + term);
  return static_cast<float>(total);
}

// Returns vectors of +-1, with one value that TF32 cannot represent.
Vectors make_probe(int64_t length) {
  Random random(3);
  Vectors vectors{Floats(length), Floats(length)};
  for (float& x : vectors.a) x = random.next_bool(0.5) ? 1 : -1;
  for (float& x : vectors.b) x = random.next_bool(0.5) ? 1 : -1;
  vectors.a[length / 2] = 4097;
  return vectors;
}

TEST(Dot, AcceptsEverySummationOrderAtEveryScale) {
  Random random(4);
  for (const int64_t length : {0, 1, 2, 3, 17, 1000}) {
    for (const double scale : {1e-42, 1e-21, 1.0, 1e19}) {
      for (const double mean : {0.0, 4 * scale}) {
        const Vectors v{make_normals(random, length, scale, mean),
                        make_normals(random, length, scale, mean)};
        for (const SummationOrder order : kSummationOrders)
          EXPECT_TRUE(v.make_dot_case().accepts({sum_in_order(v.get_products(), order)}));
        float fused = 0;
        for (int64_t k = 0; k < length; ++k) fused = std::fma(v.a[k], v.b[k], fused);
        EXPECT_TRUE(v.make_dot_case().accepts({fused}));
      }
    }
  }
}

TEST(Dot, AcceptsEitherTensorCoreRoundingMode) {
  Random random(5);
  for (int round = 0; round < 300; ++round) {
    const int64_t length = round < 290 ? 1 + round % 5 : 2000;
    const double mean = round % 2 * 4;
    const Vectors v{make_normals(random, length, 1, mean), make_normals(random, length, 1, mean)};
    for (const Convert convert : {truncate_to_tf32, round_to_tf32}) {
      EXPECT_TRUE(v.make_dot_case(kTf32).accepts({sum_on_tensor_cores(v.get_products(convert))}));
      EXPECT_TRUE(
          v.make_dot_case(kTf32x3).accepts({sum_on_tensor_cores(v.get_split_products(convert))}));
    }
    EXPECT_TRUE(v.make_dot_case({.uses_tensor_cores = true}, bf16)
                    .accepts({sum_on_tensor_cores(v.get_products(to_bf16))}));
  }
}

TEST(Dot, DistinguishesTruncatedFromRoundedSums) {
  Vectors v{Floats(64, 0x1.fcp-24F), Floats(64, 1)};
  v.a[0] = 1;
  const float truncating = sum_on_tensor_cores(v.get_products());
  EXPECT_TRUE(v.make_dot_case({.uses_tensor_cores = true}, bf16).accepts({truncating}));
  EXPECT_FALSE(v.make_dot_case({}, bf16).accepts({truncating}));
}

TEST(Dot, RejectsEachLowerPrecision) {
  Random random(6);
  const Vectors v{make_normals(random, 16), make_normals(random, 16)};
  EXPECT_FALSE(v.make_dot_case().accepts(
      {sum_in_order(v.get_products(round_to_tf32), SummationOrder::forwards)}));
  EXPECT_FALSE(v.make_dot_case(kTf32x3).accepts(
      {sum_in_order(v.get_products(round_to_tf32), SummationOrder::forwards)}));
  EXPECT_FALSE(v.make_dot_case().accepts({sum_in_f16(v.get_products())}));
  const Vectors uniform{Floats(16, 1.003F), Floats(16, 1)};
  EXPECT_FALSE(uniform.make_dot_case(kTf32).accepts(
      {sum_in_order(uniform.get_products(to_bf16), SummationOrder::forwards)}));
}

TEST(Dot, RequiresExactResultForExactInputsAtAnyLength) {
  for (const int64_t length : {4096, 262144}) {
    const Vectors v = make_probe(length);
    const OperationTestCase ieee = v.make_dot_case();
    Floats terms = v.get_products();
    const float correct = sum_in_order(terms, SummationOrder::forwards);
    EXPECT_EQ(ieee.check(Floats{correct}).stats.exact_count, 1);
    EXPECT_TRUE(ieee.accepts({correct}));

    const float in_tf32 = sum_in_order(v.get_products(round_to_tf32), SummationOrder::forwards);
    EXPECT_FALSE(ieee.accepts({in_tf32}));
    EXPECT_FALSE(v.make_dot_case(kTf32x3).accepts({in_tf32}));
    EXPECT_TRUE(v.make_dot_case(kTf32).accepts({in_tf32}));
    EXPECT_FALSE(ieee.accepts({sum_in_f16(terms)}));
    EXPECT_FALSE(ieee.accepts({correct - terms.back()}));
  }
}

TEST(Dot, RequiresExactResultForAOneHotRow) {
  Random random(7);
  Vectors v{Floats(4096), make_normals(random, 4096)};
  v.a[99] = 1;
  EXPECT_TRUE(v.make_dot_case().accepts({v.b[99]}));
  EXPECT_FALSE(v.make_dot_case().accepts({std::nextafter(v.b[99], 9.0F)}));
}

TEST(Dot, AcceptsInfinitiesOnlyWhereASumMayOverflow) {
  const OperationTestCase large = Vectors{{3e38F, 3e38F, -3e38F}, {1, 1, 1}}.make_dot_case();
  EXPECT_TRUE(large.accepts({3e38F}));
  EXPECT_TRUE(large.accepts({INFINITY}));
  EXPECT_FALSE(large.accepts({0}));
  EXPECT_FALSE((Vectors{{1e38F, 1e38F}, {1, 1}}.make_dot_case().accepts({INFINITY})));
  EXPECT_TRUE((Vectors{{INFINITY, 1}, {-1, 1}}.make_dot_case().accepts({-INFINITY})));
  EXPECT_FALSE((Vectors{{INFINITY, 1}, {-1, 1}}.make_dot_case().accepts({NAN})));
  EXPECT_FALSE((Vectors{{INFINITY, 1}, {0, 1}}.make_dot_case().accepts({1})));
  // The largest f32 rounds to an infinity in TF32.
  EXPECT_TRUE((Vectors{{0x1.fffffep127F}, {0}}.make_dot_case(kTf32).accepts({NAN})));
}

TEST(Dot, BroadcastsBatchesAndDropsTheAxisOfAVector) {
  const Tensor a = make_tensor({2, 1, 1, 2}, {1, 2, 3, 4});
  const OperationTestCase batched{Op::dot, {a, make_tensor({3, 2, 1}, {1, 0, 0, 1, 1, 1})}};
  EXPECT_EQ(batched.compute_expected().type.shape, (Extents{2, 3, 1, 1}));
  EXPECT_TRUE(batched.accepts({1, 2, 3, 3, 4, 7}));
  EXPECT_FALSE(batched.accepts({1, 2, 3, 1, 2, 3}));
  const OperationTestCase left{
      Op::dot, {make_tensor({2}, {1, 10}), make_tensor({1, 2, 3}, {1, 2, 3, 4, 5, 6})}};
  EXPECT_EQ(left.compute_expected().type.shape, (Extents{1, 3}));
  EXPECT_TRUE(left.accepts({41, 52, 63}));
  EXPECT_EQ(
      (OperationTestCase{Op::dot, {a, make_tensor({2}, {1, 1})}}.compute_expected().type.shape),
      (Extents{2, 1, 1}));
}

TEST(Linear, ReadsEveryChunkOfTheWeights) {
  Random random(8);
  const Floats weights = decode_floats(make_tensor({300}, make_normals(random, 300), f16));
  const OperationTestCase linear{Op::linear,
                                 {make_tensor({1}, {1}), make_tensor({300, 1}, weights, f16)}};
  EXPECT_TRUE(linear.accepts(weights));
  Floats wrong = weights;
  wrong[299] *= 1.001F;
  EXPECT_EQ(linear.check(wrong).mismatch->index, Extents{299});
}

Tensor make_random_row(Random& random, ElementType type, int64_t width) {
  Tensor row{{type, {1, width}}};
  row.bytes.resize(row.type.get_size_bytes());
  // Clearing bit 6 of every odd byte keeps each f16 field finite.
  for (size_t index = 0; index < row.bytes.size(); ++index) {
    row.bytes[index] = static_cast<std::byte>(random.next() & (index % 2 == 0 ? 0xff : 0xbf));
  }
  // Its scale is an exponent, which must leave the products within the range of f32.
  for (size_t index = 0; type == mxfp4 && index < row.bytes.size(); index += get_block_bytes(type))
    row.bytes[index] = static_cast<std::byte>(random.next_in_range(112, 128));
  return row;
}

// Returns the terms as a kernel forms them: integer dots of unsigned codes, with the bias and
// minimum applied through the activation sums.
Floats get_folded_terms(const Tensor& x, const Tensor& weights) {
  const ElementType type = weights.type.element;
  Floats terms;
  Block w;
  Block activations;
  for (int64_t k = 0; k < x.type.get_element_count(); k += 16) {
    unpack_block(type, &weights.bytes[k / get_block_size(type) * get_block_bytes(type)], w);
    unpack_block(q8_activation, &x.bytes[k / 32 * 40], activations);
    int dot = 0;
    int total = 0;
    for (int64_t index = k; index < k + 16; ++index) {
      dot += w.codes[index % w.size] * activations.codes[index % 32];
      total += activations.codes[index % 32];
    }
    const auto scale = static_cast<float>(activations.scale * w.get_sub_block(k % w.size).scale);
    const auto minimum =
        static_cast<float>(activations.scale * w.get_sub_block(k % w.size).minimum);
    terms.push_back(scale * static_cast<float>(dot));
    terms.push_back(minimum * static_cast<float>(total) -
                    scale * static_cast<float>(w.bias * total));
  }
  return terms;
}

TEST(Linear, AcceptsFoldedBiasesAndRejectsAWrongTerm) {
  Random random(9);
  for (const ElementType type : get_weight_types()) {
    if (is_float(type)) continue;
    SCOPED_TRACE(get_name(type));
    for (const double scale : {1e-35, 1e33, 1.0}) {
      const Tensor x = make_tensor({512}, make_normals(random, 512, scale, scale), q8_activation);
      const OperationTestCase linear{Op::linear, {x, make_random_row(random, type, 512)}};
      Floats terms = get_folded_terms(x, linear.inputs[1]);
      for (const SummationOrder order : kSummationOrders)
        EXPECT_TRUE(linear.accepts({sum_in_order(terms, order)}));
      if (scale != 1) continue;
      *std::ranges::max_element(terms, {}, [](float term) { return std::abs(term); }) *= 0.99F;
      EXPECT_FALSE(linear.accepts({sum_in_order(terms, SummationOrder::forwards)}));
    }
  }
}

TEST(Linear, IsExactWhereTheScalesArePowersOfTwo) {
  Floats values(64, 3);
  values[0] = values[32] = 127;
  const OperationTestCase linear{
      Op::linear, {make_tensor({64}, values, q8_activation), make_tensor({1, 64}, values, q8_0)}};
  EXPECT_TRUE(linear.accepts({32816}));
  EXPECT_FALSE(linear.accepts({32816.004F}));
}

}  // namespace
}  // namespace temper::reference
