#include "runtime/formats/safetensors.h"

#include "runtime/base/error_testing.h"
#include "runtime/formats/encoding.h"

namespace temper {
namespace {

using testing::ElementsAre;

auto IsRejectedWith(const std::string& substring) {
  return FailsWith(ErrorCode::invalid_model, substring);
}

std::string make_entry(std::string_view name, std::string_view type, std::string_view shape,
                       std::string_view range) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, type, shape,
                     range);
}

std::string make_safetensors(const std::string& entries, std::string_view data = "abcdefgh") {
  std::string bytes;
  encoding::append_value(bytes, "{" + entries + "}");
  return bytes.append(data);
}

class SafetensorsTest : public testing::Test {
 protected:
  SafetensorsTest() { save_file("config.json", "{}"); }
  void save_file(std::string_view name, std::string_view contents) const {
    write_file_atomically(directory / name, contents);
  }
  auto make_open_call() const {
    return [this] { return open_model_file(directory.get_path()); };
  }

  TemporaryDirectory directory;
};

TEST_F(SafetensorsTest, AlignsTensorsForAnyHeaderLength) {
  for (const char* padding : {"", " ", "  ", "   "}) {
    save_file(kSafetensorsFile, make_safetensors(R"("__metadata__":{"format":"pt"},)" +
                                                 make_entry("b", "F32", "", "4,8") + "," +
                                                 make_entry("a", "BF16", "1,2", "0,4") + "," +
                                                 make_entry("ids", "I64", "0", "8,8") + padding));
    const ModelFile model = make_open_call()();
    EXPECT_EQ(model.get_tensor("a").type, (TensorType{ElementType::bf16, {1, 2}}));
    const SharedBytes scalar = model.get_tensor("b", {}).read();
    EXPECT_EQ(scalar.as_text(), "efgh");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(scalar.span.data()) % 4, 0);
    EXPECT_THAT([&] { model.get_tensor("ids"); }, FailsWith(ErrorCode::unsupported, "I64"));
  }
}

TEST_F(SafetensorsTest, ReportsEachKindOfCorruption) {
  const std::string complete_file = make_safetensors(make_entry("t", "F32", "2", "0,8"));
  const std::pair<std::string, const char*> cases[] = {
      {"", "truncated"},
      {complete_file.substr(0, 20), "truncated"},
      {complete_file.substr(0, complete_file.size() - 1), "1 bytes are missing"},
      {complete_file + "x", "belong to no tensor"},
      {make_safetensors("oops"), "not valid"},
      {make_safetensors(make_entry("t", "F32", "3", "0,8")),
       "'t' has 8 bytes, but its shape needs 12"},
      {make_safetensors(make_entry("t", "F32", "-2", "0,8")),
       "'t' has something other than a size"},
      {make_safetensors(make_entry("t", "F32", "2", "8,0")), "'t' has malformed data_offsets"},
      {make_safetensors(make_entry("t", "F32", "4294967296,4294967296", "0,0")),
       "'t' has an impossible extent"},
      {make_safetensors(make_entry("t", "F32", "1", "0,4") + "," +
                        make_entry("u", "F32", "1", "2,6")),
       "'u' overlaps 't'"},
      {make_safetensors(make_entry("t", "F32", "1", "0,4") + "," +
                        make_entry("t", "F32", "1", "4,8")),
       "two tensors"},
  };
  for (const auto& [bytes, message] : cases) {
    save_file(kSafetensorsFile, bytes);
    EXPECT_THAT(make_open_call(), IsRejectedWith(message));
  }
}

TEST_F(SafetensorsTest, ChecksShardsAgainstTheirIndex) {
  EXPECT_THAT(make_open_call(), IsRejectedWith("has neither"));
  save_file(kSafetensorsIndex, R"({"weight_map":{"a":"1.safetensors","b":"2.safetensors"}})");
  save_file("1.safetensors", make_safetensors(make_entry("a", "F32", "2", "0,8")));
  EXPECT_THAT(make_open_call(), IsRejectedWith("'2.safetensors' is missing"));
  save_file("2.safetensors", make_safetensors(make_entry("c", "F32", "2", "0,8")));
  EXPECT_THAT(make_open_call(),
              IsRejectedWith("'b' names a tensor that is missing from '2.safetensors'"));
  save_file("2.safetensors", make_safetensors(make_entry("b", "F16", "4", "0,8"), "12345678"));
  EXPECT_EQ(make_open_call()().get_tensor("b").read().as_text(), "12345678");
}

TEST_F(SafetensorsTest, FlattensTheConfiguration) {
  save_file("config.json",
            "\ufeff{\"a\": {\"b\": 2.0, \"c\": null},\r\n"
            R"("ids": [1, 2], "mixed": [1, 0.5], "list": [{"type": "x"}], "on": true,
                         "huge": 1000000000000000019884624838656})");
  const Metadata metadata = open_model_metadata(directory.get_path()).get_metadata();
  EXPECT_EQ(metadata.get<int64_t>("a.b"), 2);
  EXPECT_FALSE(metadata.contains("a.c"));
  EXPECT_THAT(metadata.get<std::vector<int64_t>>("ids"), ElementsAre(1, 2));
  EXPECT_THAT(metadata.get<std::vector<int64_t>>("a.b"), ElementsAre(2));
  EXPECT_THAT(metadata.get<std::vector<double>>("mixed"), ElementsAre(1, 0.5));
  EXPECT_EQ(metadata.get<std::string>("list.0.type"), "x");
  EXPECT_TRUE(metadata.get<bool>("on"));
  EXPECT_THAT([&] { metadata.get<int64_t>("huge"); }, IsRejectedWith("config.json: key 'huge'"));
}

TEST_F(SafetensorsTest, RejectsMalformedConfiguration) {
  save_file("config.json", std::string(100'000, '['));
  EXPECT_THAT(make_open_call(), IsRejectedWith("nested more than 64 deep"));
  save_file("config.json", "{\n\"a\": 1,}");
  EXPECT_THAT(make_open_call(), IsRejectedWith("line 2"));
}

}  // namespace
}  // namespace temper
