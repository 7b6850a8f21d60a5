#include "runtime/base/suggestion.h"

#include <gtest/gtest.h>

namespace temper {
namespace {

TEST(Suggestion, SuggestsClosestNameWithinThreshold) {
  constexpr std::string_view kNames[] = {"dot", "reduce", "replay", "report"};
  EXPECT_EQ(format_suggestion("dto", kNames), " (did you mean 'dot'?)");
  EXPECT_EQ(format_suggestion("REPLY", kNames), " (did you mean 'replay'?)");
  EXPECT_EQ(format_suggestion("reportt", kNames), " (did you mean 'report'?)");
  EXPECT_EQ(format_suggestion("add", kNames), "");
  EXPECT_EQ(format_suggestion("", kNames), "");
  EXPECT_EQ(format_suggestion(std::string(1'000'000, 'r'), kNames), "");
}

}  // namespace
}  // namespace temper
