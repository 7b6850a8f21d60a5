#include "runtime/server/fields.h"

#include "runtime/base/error_testing.h"
#include "runtime/server/call.h"
#include "runtime/server/completion_fields.h"

namespace temper::server {
namespace {

RequestOptions parse_request_options(std::string_view members) {
  RequestOptions options;
  read_json_body(fmt::format(R"({{"model":"m",{}}})", members),
                 [&](Json body) { options = read_request_options(body); });
  return options;
}

TEST(FieldsTest, KeepAliveIsSecondsOrAGoDuration) {
  EXPECT_EQ(parse_request_options(R"("keep_alive":1.5)").keep_alive, Seconds(1.5));
  EXPECT_EQ(parse_request_options(R"("keep_alive":"1h30m.5s")").keep_alive, Seconds(5400.5));
  EXPECT_EQ(parse_request_options(R"("keep_alive":"250ms")").keep_alive, Seconds(0.25));
  EXPECT_EQ(parse_request_options(R"("keep_alive":"0")").keep_alive, Seconds(0));
  EXPECT_EQ(parse_request_options(R"("keep_alive":null)").keep_alive, std::nullopt);
  for (const char* forever : {"-1", R"("-1m")", "1e300"}) {
    EXPECT_EQ(make_deadline(
                  *parse_request_options(fmt::format(R"("keep_alive":{})", forever)).keep_alive),
              kNever);
  }
  for (const char* text : {"", "5", "-1", "1d", "s", "infs", "1s ", "1m-1s"}) {
    EXPECT_THAT([&] { parse_keep_alive(text); },
                FailsWith(ErrorCode::invalid_argument, "duration"));
  }
}

TEST(FieldsTest, OptionIsAppliedInertOrRejected) {
  EXPECT_TRUE(parse_request_options(R"("options":{"top_k":3})").parameters.contains("top_k"));
  EXPECT_NO_THROW(parse_request_options(R"("options":{"use_mlock":true,"mirostat":0,"new":null})"));
  EXPECT_THAT([] { parse_request_options(R"("options":{"mirostat":2})"); },
              FailsWith(ErrorCode::unsupported, "mirostat"));
  EXPECT_THAT([] { parse_request_options(R"("options":{"temprature":0})"); },
              FailsWith(ErrorCode::invalid_argument, "temprature"));
  EXPECT_THAT([] { parse_request_options(R"("options":{"top_p":"high"})"); },
              FailsWith(ErrorCode::invalid_argument, "top_p"));
  EXPECT_THAT([] { parse_request_options(R"("priority":11)"); },
              FailsWith(ErrorCode::invalid_argument, "-10 to 10"));
}

TEST(FieldsTest, TimesKeepTheirNanoseconds) {
  const std::chrono::system_clock::time_point time(std::chrono::nanoseconds(86'401'000'000'007));
  EXPECT_EQ(format_time(time), "1970-01-02T00:00:01.000000007Z");
}

TEST(FieldsTest, NoFieldIsIgnoredThatWouldChangeAResult) {
  const auto make_check = [](std::string_view body) {
    return [body] {
      read_json_body(body, [](Json object) {
        check_fields(object, {.implemented = "stream",
                              .inert = "user",
                              .unsupported = "tools",
                              .shared = kModelFields});
      });
    };
  };
  EXPECT_NO_THROW(
      make_check(R"({"stream":true,"user":"a","tools":[],"top_k":null,"trace id":1})")());
  EXPECT_THAT(make_check(R"({"tools":[1]})"), FailsWith(ErrorCode::unsupported, "tools"));
  EXPECT_THAT(make_check(R"({"min_tokens":5})"), FailsWith(ErrorCode::unsupported, "min_tokens"));
  EXPECT_THAT(make_check(R"({"Stream":false})"),
              FailsWith(ErrorCode::invalid_argument, "'stream'"));
  EXPECT_THAT(make_check(R"({"temperature":0})"),
              FailsWith(ErrorCode::invalid_argument, "inside 'options'"));
}

}  // namespace
}  // namespace temper::server
