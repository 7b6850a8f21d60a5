#include <cmath>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error_testing.h"
#include "runtime/base/float16.h"
#include "runtime/base/random.h"
#include "runtime/base/units.h"

namespace temper {
namespace {

// Expects that every finite value round-trips, and that every midpoint rounds to the even
// neighbour.
template <class T>
void expect_nearest_even(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const auto next = static_cast<uint16_t>(bits + 1);
    const float low = to_float(T{bits});
    const float step = next < infinity ? to_float(T{next}) - low
                                       : low - to_float(T{static_cast<uint16_t>(bits - 1)});
    const float middle = low + step / 2;
    ASSERT_EQ(from_float<T>(-low).bits, bits | 0x8000);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(from_float<T>(middle).bits, bits % 2 == 0 ? bits : next);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, INFINITY)).bits, next);
  }
  EXPECT_EQ(to_float(T{infinity}), INFINITY);
  EXPECT_TRUE(std::isnan(to_float(from_float<T>(std::bit_cast<float>(0x7f800001U)))));
}

TEST(Float16, RoundsToNearestEven) {
  EXPECT_EQ(to_float(Float16{0x0001}), 0x1p-24F);
  EXPECT_EQ(to_float(Float16{0x7bff}), 65504.0F);
  expect_nearest_even<Float16>(0x7c00);
  expect_nearest_even<BFloat16>(0x7f80);
}

TEST(Arithmetic, ReportsOverflow) {
  EXPECT_EQ(checked_add(INT64_MAX - 1, 1), INT64_MAX);
  EXPECT_EQ(checked_add(INT64_MAX, 1), std::nullopt);
  EXPECT_EQ(checked_multiply(int64_t{1} << 32, int64_t{1} << 31), std::nullopt);
  EXPECT_EQ(divide_rounding_up(UINT64_MAX, 2), uint64_t{1} << 63);
}

// Stored cases depend on these numbers. The first is SplitMix64's published one.
TEST(Random, SequenceIsStable) {
  EXPECT_EQ(Random(0).next(), 0xe220a8397b1dcdafU);
  EXPECT_EQ(Random(7, "a").next(), 0x6835020016bd33c4U);
  EXPECT_EQ(Random(7).next_normal(), -0x1.01fc939a84063p-1);
}

TEST(Units, ParsesAndFormatsByteSizes) {
  EXPECT_EQ(parse_bytes("4096"), 4096U);
  EXPECT_EQ(parse_bytes("1.5 gib"), 3 * kGiB / 2);
  EXPECT_EQ(parse_bytes("2GB"), 2'000'000'000U);
  for (const char* text : {"", "-1", "nan", "inf", "8EiB", "3 apples"}) {
    EXPECT_THAT([&] { parse_bytes(text); }, FailsWith(ErrorCode::invalid_argument, "not a size"));
  }
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(11 * kGiB), "11.00 GiB");
}

TEST(Units, ParsesDurations) {
  EXPECT_EQ(parse_duration("1.5h").count(), 5400);
  EXPECT_EQ(parse_duration("20").count(), 20);
  EXPECT_THAT([] { parse_duration("1e9h"); }, FailsWith(ErrorCode::invalid_argument, "ten years"));
}

}  // namespace
}  // namespace temper
