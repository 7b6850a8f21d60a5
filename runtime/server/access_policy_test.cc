#include "runtime/server/access_policy.h"

#include "runtime/base/error_testing.h"

namespace temper::server {
namespace {

TEST(AccessPolicyTest, AllowsLocalHostsOnly) {
  const AccessPolicy policy({.hosts = {"proxy.example"}}, {});
  for (const char* host : {"localhost", "LOCALHOST:80", "127.0.0.1:11434", "127.8.9.1", "[::1]:1",
                           "0.0.0.0:11434", "app.localhost", "Proxy.example:443"}) {
    EXPECT_TRUE(policy.allows_host(host)) << host;
  }
  for (const char* host : {"other.example", "localhost.other.example", "127.0.0.1.other.example",
                           "notlocalhost", "other.example/.localhost", "localhost@other.example",
                           ":11434", "192.0.2.1", "[::2]", "localhost:x"}) {
    EXPECT_FALSE(policy.allows_host(host)) << host;
  }
}

TEST(AccessPolicyTest, AllowsLocalOriginsOnly) {
  const AccessPolicy policy({.origins = {"https://app.example"}}, {});
  for (const char* origin : {"http://localhost:3000", "https://127.0.0.1", "http://[::1]:8",
                             "app://notes", "vscode-webview://x", "https://app.example"}) {
    EXPECT_TRUE(policy.allows_origin(origin)) << origin;
  }
  for (const char* origin : {"null", "http://", "https://other.example", "http://app.example",
                             "https://app.example.other.example", "http://localhost.other.example",
                             "chrome-extension://x"}) {
    EXPECT_FALSE(policy.allows_origin(origin)) << origin;
  }
  EXPECT_TRUE(AccessPolicy({.origins = {"*"}}, {}).allows_origin("https://other.example"));
}

TEST(AccessPolicyTest, NonLoopbackAddressRequiresKeyOrOpenFlag) {
  const Address wildcard_address{"0.0.0.0"};
  EXPECT_THAT([&] { AccessPolicy({}, wildcard_address); },
              FailsWith(ErrorCode::invalid_argument, "--open"));
  EXPECT_TRUE(AccessPolicy({.api_key = "k"}, wildcard_address).allows_host("box.example"));
  EXPECT_FALSE(AccessPolicy({.allow_unauthenticated = true}, wildcard_address)
                   .allows_origin("https://other.example"));
}

TEST(AddressTest, ParsesCommonAddressForms) {
  EXPECT_EQ(Address::parse("").to_string(), "127.0.0.1:11434");
  EXPECT_EQ(Address::parse(":80").to_string(), "127.0.0.1:80");
  EXPECT_EQ(Address::parse("http://localhost:81/").to_string(), "localhost:81");
  EXPECT_EQ(Address::parse("[::1]").to_string(), "[::1]:11434");
  for (const char* text : {"::1", "a:", "a:65536", "a:-1", "https://a", "a/b"}) {
    EXPECT_THAT([&] { Address::parse(text); }, FailsWith(ErrorCode::invalid_argument, text));
  }
}

}  // namespace
}  // namespace temper::server
