#include "runtime/formats/gguf.h"

#include <fcntl.h>

#include <algorithm>

#include "runtime/base/error_testing.h"
#include "runtime/base/random.h"
#include "runtime/formats/encoding.h"

namespace temper {
namespace {

using testing::ElementsAre;

auto IsRejectedWith(const std::string& substring) {
  return FailsWith(ErrorCode::invalid_model, substring);
}

// Writes a file field by field, independently of write_gguf().
struct RawGguf {
  bool is_big_endian = false;
  uint32_t version = 3;
  size_t alignment = 32;
  uint64_t key_count = 0;
  uint64_t tensor_count = 0;
  std::string keys;
  std::string tensors;

  template <class T>
  std::string encode_number(T value) const {
    std::string bytes;
    encoding::append_value(bytes, value);
    if (is_big_endian) std::ranges::reverse(bytes);
    return bytes;
  }
  std::string encode_string(const std::string& value) const {
    return encode_number<uint64_t>(value.size()) + value;
  }
  std::string encode_list_header(ValueType type, uint64_t count) const {
    return encode_number(type) + encode_number(count);
  }

  RawGguf& add_key(const std::string& name, ValueType type, const std::string& value) {
    ++key_count;
    keys += encode_string(name) + encode_number(type) + value;
    return *this;
  }
  RawGguf& add_tensor(const std::string& name, const std::vector<uint64_t>& extents, uint32_t type,
                      uint64_t offset) {
    ++tensor_count;
    tensors += encode_string(name) + encode_number<uint32_t>(extents.size());
    for (const uint64_t extent : extents) tensors += encode_number(extent);
    tensors += encode_number(type) + encode_number(offset);
    return *this;
  }
  RawGguf& add_split_keys(uint16_t index, uint16_t count, int32_t total_tensor_count) {
    add_key("split.no", ValueType::u16, encode_number(index))
        .add_key("split.count", ValueType::u16, encode_number(count));
    return add_key("split.tensors.count", ValueType::i32, encode_number(total_tensor_count));
  }
  std::string serialize(const std::string& data = std::string(64, 'x')) const {
    std::string file = "GGUF" + encode_number(version) + encode_number(tensor_count) +
                       encode_number(key_count) + keys + tensors;
    file.resize((file.size() + alignment - 1) / alignment * alignment);
    return file + data;
  }
};

class GgufTest : public testing::Test {
 protected:
  std::string save_file(const std::string& bytes, const std::string& name = "model.gguf") const {
    std::remove((directory / name).c_str());  // Truncating would wait for the disk.
    const File file(directory / name, O_WRONLY | O_CREAT);
    file.write(bytes);
    return file.get_path();
  }
  auto make_open_call(const std::string& bytes) const {
    return [this, bytes] { open_model_file(save_file(bytes)); };
  }

  static std::string make_sample_file(RawGguf raw) {
    raw.add_key("general.alignment", ValueType::u32, raw.encode_number<uint32_t>(raw.alignment));
    raw.add_key("count", ValueType::i16, raw.encode_number<int16_t>(-300));
    raw.add_key("real", ValueType::f64, raw.encode_number(0.25));
    raw.add_key("words", ValueType::list,
                raw.encode_list_header(ValueType::string, 2) + raw.encode_string("a") +
                    raw.encode_string({'\0', 'b'}));
    raw.add_key("nested", ValueType::list,
                raw.encode_list_header(ValueType::list, 1) +
                    raw.encode_list_header(ValueType::u8, 1) + "x");
    raw.add_key("flags", ValueType::list,
                raw.encode_list_header(ValueType::boolean, 2) + std::string{1, 0});
    raw.add_tensor("blocks", {32, 1}, 2, 64)
        .add_tensor("empty", {0, 3}, 0, 0)
        .add_tensor("floats", {2, 1, 1}, 0, 0);
    const std::string floats = raw.encode_number(1.5F) + raw.encode_number(-2.0F);
    return raw.serialize(floats + std::string(56, '\0') + raw.encode_number<uint16_t>(0x3c00) +
                         "0123456789abcdef");
  }

  static void expect_sample(const ModelFile& model) {
    const Metadata& keys = model.get_metadata();
    EXPECT_EQ(keys.get<int64_t>("count"), -300);
    EXPECT_EQ(keys.find_type("count"), ValueType::i16);
    EXPECT_EQ(keys.get<double>("real"), 0.25);
    EXPECT_THAT(keys.get<std::vector<std::string_view>>("words"),
                ElementsAre("a", std::string{'\0', 'b'}));
    EXPECT_THAT(keys.get<std::vector<int64_t>>("flags"), ElementsAre(1, 0));
    const SharedBytes floats = model.get_tensor("floats", {1, 1, 2}).read();
    EXPECT_EQ(reinterpret_cast<const float*>(floats.span.data())[1], -2.0F);
    EXPECT_EQ(model.get_tensor("blocks", {1, 32}).read().as_text(),
              '\0' + std::string("<0123456789abcdef"));
    EXPECT_TRUE(model.get_tensor("empty", {3, 0}).read().span.empty());
  }

  TemporaryDirectory directory;
};

TEST_F(GgufTest, ReadsEveryVersionByteOrderAndAlignment) {
  for (const RawGguf& raw : {RawGguf{}, RawGguf{.version = 2}, RawGguf{.is_big_endian = true},
                             RawGguf{.alignment = 1}, RawGguf{.alignment = 64}}) {
    const ModelFile model = open_model_file(save_file(make_sample_file(raw)));
    expect_sample(model);
    write_gguf(directory / "copy", model);
    expect_sample(open_model_file(directory / "copy"));
    EXPECT_EQ(compute_gguf_size(model), map_file(directory / "copy").span.size());
  }
}

TEST_F(GgufTest, TensorBytesOutliveModelAndPageRelease) {
  const std::string data(1 << 16, 'x');
  const StoredTensor tensor =
      open_model_file(save_file(RawGguf().add_tensor("a", {1 << 14}, 0, 0).serialize(data)))
          .get_tensor("a");
  const SharedBytes retained_bytes = tensor.read();
  EXPECT_EQ(tensor.read().as_text(), data);
  EXPECT_EQ(retained_bytes.as_text(), data);
}

TEST_F(GgufTest, RejectsFileTruncatedAtAnyOffset) {
  const std::string complete_file = make_sample_file({});
  for (size_t size = 4; size < complete_file.size(); ++size)
    EXPECT_THAT(make_open_call(complete_file.substr(0, size)), IsRejectedWith("truncated"));
  EXPECT_THAT(make_open_call(complete_file.substr(0, complete_file.size() - 5)),
              IsRejectedWith("'blocks' exceeds the end"));
  EXPECT_THAT(make_open_call(complete_file.substr(0, complete_file.size() - 5)),
              IsRejectedWith("5 bytes are missing"));
  EXPECT_EQ(open_model_metadata(directory / "model.gguf").get_metadata().get<int64_t>("count"),
            -300);
}

TEST_F(GgufTest, CorruptionIsRejectedOrReadsStayInBounds) {
  Random random(1);
  int rejection_count = 0;
  for (int iteration = 0; iteration < 2000; ++iteration) {
    std::string bytes = make_sample_file({.is_big_endian = iteration % 4 == 0});
    bytes[random.next_below(bytes.size())] =
        static_cast<char>(random.next_bool(0.5) ? 0xff : random.next());
    try {
      const ModelFile model = open_model_file(save_file(bytes));
      for (const StoredTensor& tensor : model.get_tensors()) {
        EXPECT_EQ(std::string(tensor.read().as_text()).size(), tensor.type.get_size_bytes());
      }
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::invalid_model);
      ++rejection_count;
    }
  }
  EXPECT_GT(rejection_count, 500);
}

TEST_F(GgufTest, ReportsInconsistentKeyOrTensorByName) {
  const RawGguf raw;
  std::string nested_lists;
  for (int depth = 0; depth < 100; ++depth)
    nested_lists += raw.encode_list_header(ValueType::list, 1);
  const std::pair<RawGguf, const char*> cases[] = {
      {RawGguf{.version = 1}, "version 1"},
      {RawGguf{.tensor_count = uint64_t{1} << 60}, "1152921504606846976 tensors"},
      {RawGguf().add_key("k", ValueType::list,
                         raw.encode_list_header(ValueType::u64, uint64_t{1} << 61)),
       "'k' declares"},
      {RawGguf().add_key("k", ValueType::list, nested_lists), "'k' nests"},
      {RawGguf().add_key("k", ValueType{13}, ""), "'k' has the unknown value type"},
      {RawGguf().add_key("k", ValueType::u8, "a").add_key("k", ValueType::u8, "b"),
       "'k' is duplicated"},
      {RawGguf().add_key("\x1b", ValueType::boolean, "2"), "'\\x1b' has a boolean"},
      {RawGguf().add_key("general.alignment", ValueType::u32, raw.encode_number(0U)),
       "general.alignment"},
      {RawGguf().add_tensor("t", {1ULL << 32, 1ULL << 32}, 0, 0), "'t' has an impossible extent"},
      {RawGguf().add_tensor("t", {1}, 0, UINT64_MAX - 31), "'t' has an impossible offset"},
      {RawGguf().add_tensor("t", {1}, 0, 4), "'t' is at offset 4"},
      {RawGguf().add_tensor("t", {31}, 2, 0), "'t' has rows of 31"},
      {RawGguf().add_tensor("t", {1}, 0, 0).add_tensor("t", {1}, 0, 32), "two tensors named 't'"},
      {RawGguf().add_tensor("t", {9}, 0, 0).add_tensor("u", {1}, 0, 32), "'u' overlaps 't'"},
  };
  for (const auto& [file, message] : cases)
    EXPECT_THAT(make_open_call(file.serialize()), IsRejectedWith(message));
  EXPECT_THAT(make_open_call(""), IsRejectedWith("empty"));
  EXPECT_THAT(make_open_call("version https://git-lfs.github.com/spec/v1"),
              IsRejectedWith("git lfs pull"));
}

TEST_F(GgufTest, ReportsMissingKeyWrongTypeAndWrongShape) {
  const ModelFile model = open_model_file(save_file(make_sample_file({})));
  const Metadata& keys = model.get_metadata();
  EXPECT_THAT([&] { keys.get<int64_t>("absent"); }, IsRejectedWith("'absent' is missing"));
  EXPECT_THAT([&] { keys.get<int64_t>("real"); }, IsRejectedWith("'real' is 0.25"));
  EXPECT_THAT([&] { keys.get<std::string>("words"); }, IsRejectedWith("'words' is a list"));
  EXPECT_THAT([&] { keys.get<std::vector<double>>("nested"); }, IsRejectedWith("'nested'"));
  EXPECT_THAT([&] { model.get_tensor("floats", {2}); }, IsRejectedWith("'floats' has the shape"));
}

TEST_F(GgufTest, UnsupportedTypeFailsOnlyOnAccess) {
  const ModelFile model = open_model_file(
      save_file(RawGguf().add_tensor("t", {32}, 24, 0).add_tensor("u", {1}, 99, 32).serialize()));
  EXPECT_THAT([&] { model.get_tensor("t"); },
              FailsWith(ErrorCode::unsupported, "'t' has the type I8"));
  EXPECT_THAT([&] { write_gguf(directory / "copy", model); },
              FailsWith(ErrorCode::unsupported, "'t'"));
}

TEST_F(GgufTest, MergesPartsAndReportsEachFailureMode) {
  const std::string first = RawGguf()
                                .add_split_keys(0, 2, 2)
                                .add_key("k", ValueType::u8, "a")
                                .add_tensor("a", {16}, 0, 0)
                                .serialize();
  const std::string second =
      RawGguf().add_split_keys(1, 2, 2).add_tensor("b", {16}, 0, 0).serialize();
  const std::string first_path = save_file(first, "m-00001-of-00002.gguf");
  const auto open_first = [&] { open_model_file(first_path); };
  EXPECT_THAT(open_first, IsRejectedWith("part 2 of 2 is missing"));

  const std::string second_path = save_file(second, "m-00002-of-00002.gguf");
  for (const std::string& path : {first_path, second_path}) {
    EXPECT_EQ(open_model_file(path).get_tensors().back().name, "b");
    EXPECT_TRUE(open_model_metadata(path).get_metadata().contains("k"));
  }
  EXPECT_EQ(open_gguf_parts(std::array{save_file(second, "x"), save_file(first, "y")})
                .get_tensors()
                .front()
                .name,
            "a");
  EXPECT_THAT(make_open_call(first), IsRejectedWith("rename it to NAME-00001-of-00002.gguf"));
  EXPECT_THAT(make_open_call(first + second), IsRejectedWith("cannot be concatenated"));

  save_file(first, "m-00002-of-00002.gguf");
  EXPECT_THAT(open_first, IsRejectedWith("part 1 of 2; expected part 2 of 2"));
  save_file(RawGguf().add_split_keys(1, 2, 7).add_tensor("b", {16}, 0, 0).serialize(),
            "m-00002-of-00002.gguf");
  EXPECT_THAT(open_first, IsRejectedWith("from different models"));
}

TEST_F(GgufTest, OverwrittenSourceKeepsMetadataAndFailsWrite) {
  const std::string path = save_file(make_sample_file({}));
  const ModelFile model = open_model_file(path);
  File(path, O_WRONLY | O_TRUNC).write("other contents");
  EXPECT_EQ(model.get_metadata().get<int64_t>("count"), -300);
  EXPECT_THAT([&] { write_gguf(directory / "copy", model); }, IsRejectedWith("overwritten"));
  EXPECT_THAT(list_directory(directory.get_path()), ElementsAre("model.gguf"));
}

TEST_F(GgufTest, FailedWritePreservesExistingFile) {
  ModelFile model(ModelFormat::gguf, Metadata());
  model.add_tensor(
      {"t", {ElementType::f32, {1}}, []() -> SharedBytes { fail(ErrorCode::cancelled, "stop"); }});
  const std::string path = save_file("old");
  EXPECT_THAT([&] { write_gguf(path, model); }, FailsWith(ErrorCode::cancelled, "stop"));
  EXPECT_EQ(read_file(path), "old");
  EXPECT_THAT(list_directory(directory.get_path()), ElementsAre("model.gguf"));
}

}  // namespace
}  // namespace temper
