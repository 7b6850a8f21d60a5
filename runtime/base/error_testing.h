// For tests: EXPECT_THAT([&] { ... }, FailsWith(ErrorCode::not_found, "part of the message")).
#pragma once

#include <gmock/gmock.h>

#include "runtime/base/error.h"

namespace temper {

inline auto FailsWith(ErrorCode code, const std::string& message_substring) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(message_substring))));
}

}  // namespace temper
