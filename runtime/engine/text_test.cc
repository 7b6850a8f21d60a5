#include <gtest/gtest.h>

#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"
#include "runtime/engine/text_stream.h"
#include "runtime/text/text_file.h"

namespace temper {
namespace {

using Fragments = std::vector<std::string>;

Fragments stream_fragments(const Fragments& fragments, const Fragments& stops = {}) {
  TextStream stream(stops);
  Fragments emitted;
  for (const std::string& fragment : fragments) emitted.push_back(stream.push(fragment));
  emitted.push_back(stream.has_stopped() ? "stopped" : stream.finish());
  return emitted;
}

TEST(TextStream, EmitsOnlyCompleteCharacters) {
  EXPECT_EQ(stream_fragments({"a\xf0\x9f", "\x98", "\x80!"}),
            (Fragments{"a", "", "\U0001F600!", ""}));
  EXPECT_EQ(stream_fragments({"\xe2", "x\x80", "\xc3"}),
            (Fragments{"", "\uFFFDx\uFFFD", "", "\uFFFD"}));
  EXPECT_EQ(stream_fragments({"\xed\xa0\x80"}), (Fragments{"\uFFFD\uFFFD\uFFFD", ""}));
}

TEST(TextStream, RemovesStopStringsThatSpanTokens) {
  EXPECT_EQ(stream_fragments({"a <", "/s", "> b", "c"}, {"</s>"}),
            (Fragments{"a ", "", "", "", "stopped"}));
  EXPECT_EQ(stream_fragments({"<<", "/x", "</"}, {"", "</s>"}), (Fragments{"<", "</x", "", "</"}));
  EXPECT_EQ(stream_fragments({"one two three"}, {"three", "two"}), (Fragments{"one ", "stopped"}));
}

TEST(TextFile, ReadsTheSameWhicheverEditorSavedIt) {
  const TemporaryDirectory directory;
  const auto read = [&](std::string_view bytes) {
    write_file_atomically(directory / "text", bytes);
    return read_text(directory / "text");
  };
  for (const char* bytes : {"é\n\nb\n", "\uFEFFé\r\n\r\nb\r\n"}) {
    EXPECT_EQ(read(bytes), "é\n\nb\n");
  }
  EXPECT_EQ(read(" a\rb\uFEFF \r"), " a\rb\uFEFF \r");
  EXPECT_EQ(read(std::string_view("\xff\xfe\xe9\0\r\0\n\0b\0", 10)), "é\nb");
  for (const std::string_view bytes :
       {std::string_view("\ncaf\xe9"), std::string_view("\n\0b\0", 4)}) {
    EXPECT_THAT([&] { read(bytes); }, FailsWith(ErrorCode::invalid_argument, "line 2: the byte"));
  }
}

}  // namespace
}  // namespace temper
