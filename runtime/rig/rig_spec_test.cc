#include "runtime/rig/rig_spec.h"

#include <gmock/gmock.h>

#include "runtime/base/error.h"

namespace temper {
namespace {

TEST(RigSpec, RoundTripsThroughText) {
  for (const char* text :
       {"auto", "cpu", "cuda", "sim:8x6.1@11GiB", "sim:gtx1660,rtx5080,13.0", "cuda:0,1",
        "cuda:4x0@2GiB", "cuda:0/7.5", "sim:99.9@1000,4095x8.0@3KiB"}) {
    EXPECT_EQ(to_string(parse_rig(text)), text);
  }
  EXPECT_EQ(to_string(parse_rig(" sim:1xGTX1660 , 8.0 @ 1024 MiB")), "sim:gtx1660,8.0@1GiB");
  EXPECT_EQ(parse_rig("sim:8x6.1,7.5").get_gpu_count(), 9);
}

TEST(RigSpec, ErrorsNameTheCause) {
  const std::pair<const char*, const char*> invalid_specs[] = {{"", "not a rig"},
                                                               {"gpu", "not a rig"},
                                                               {"sim:", "neither a capability"},
                                                               {"sim:8", "rtx5080"},
                                                               {"sim:8.0,", "neither"},
                                                               {"sim:8.10", "neither"},
                                                               {"sim:0x8.0", "1 to 4096"},
                                                               {"sim:4097x8.0", "at most"},
                                                               {"sim:99999999999x8.0", "1 to 4096"},
                                                               {"sim:8.0@lots", "lots"},
                                                               {"cuda:-1", "a GPU ordinal"},
                                                               {"cuda:0/7", "a GPU ordinal"}};
  for (const auto& invalid_spec : invalid_specs) {
    EXPECT_THAT([&] { parse_rig(invalid_spec.first); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(invalid_spec.second)))
        << invalid_spec.first;
  }
}

}  // namespace
}  // namespace temper
