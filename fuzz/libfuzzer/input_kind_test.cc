#include "fuzz/libfuzzer/input_kind.h"

#include <gtest/gtest.h>

namespace temper::fuzz {
namespace {

TEST(InputKinds, SeedsAreAcceptedAndCorruptedSeedsDoNotCrash) {
  for (const InputKind& kind : get_input_kinds()) {
    Random random(1, kind.name);
    int rejected_count = 0;
    for (int round = 0; round < 30; ++round) {
      const std::string seed = kind.make_seed(random);
      ASSERT_TRUE(kind.run(seed).is_accepted) << kind.name << ": " << seed;
      std::string corrupted =
          seed.substr(0, random.next_bool(0.5) ? seed.size() : 1 + random.next_below(seed.size()));
      corrupted[random.next_below(corrupted.size())] =
          kind.mutate == nullptr ? static_cast<char>(random.next()) : '\0';
      rejected_count += kind.run(corrupted).is_accepted ? 0 : 1;
      if (kind.mutate != nullptr) kind.run(kind.mutate(random, seed));
    }
    EXPECT_GT(rejected_count, 0) << kind.name;
  }
}

}  // namespace
}  // namespace temper::fuzz
