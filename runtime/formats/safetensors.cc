#include "runtime/formats/safetensors.h"

#include <algorithm>
#include <array>
#include <set>

#include "runtime/base/error.h"
#include "runtime/formats/encoding.h"
#include "runtime/formats/json.h"
#include "runtime/formats/printable.h"
#include "runtime/formats/tensor_table.h"

namespace temper {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

constexpr auto kTypes = std::to_array<StoredType>({
    {"F32", 1, 4, ElementType::f32},
    {"F16", 1, 2, ElementType::f16},
    {"BF16", 1, 2, ElementType::bf16},
    {"I32", 1, 4, ElementType::i32},
    {"BOOL", 1, 1},
    {"U8", 1, 1},
    {"I8", 1, 1},
    {"F8_E5M2", 1, 1},
    {"F8_E4M3", 1, 1},
    {"I16", 1, 2},
    {"U16", 1, 2},
    {"U32", 1, 4},
    {"F64", 1, 8},
    {"I64", 1, 8},
    {"U64", 1, 8},
});

std::vector<uint64_t> read_sizes(const TensorTable& table, Json tensor, std::string_view key) {
  const Json list = tensor[key];
  if (list.get_kind() != Json::Kind::list)
    table.throw_invalid(tensor.get_key(), fmt::format("has no {}", key));
  std::vector<uint64_t> sizes;
  for (const Json size : list) {
    if (size.get_kind() != Json::Kind::integer || size.get_integer() < 0) {
      table.throw_invalid(tensor.get_key(),
                          fmt::format("has something other than a size in its {}", key));
    }
    sizes.push_back(static_cast<uint64_t>(size.get_integer()));
  }
  return sizes;
}

// Adds the header entry `tensor` to `table` and returns its size in bytes.
uint64_t add_entry(TensorTable& table, Json tensor) {
  const std::string_view name = tensor.get_key();
  if (tensor["dtype"].get_kind() != Json::Kind::string) table.throw_invalid(name, "has no dtype");
  const std::vector<uint64_t> range = read_sizes(table, tensor, "data_offsets");
  if (range.size() != 2 || range[0] > range[1])
    table.throw_invalid(name, "has malformed data_offsets");
  const uint64_t stored_bytes = range[1] - range[0];

  const std::string_view dtype = tensor["dtype"].get_string();
  const auto* type = std::ranges::find(kTypes, dtype, &StoredType::name);
  if (type == kTypes.end())
    return table.add_tensor(name, {dtype, 1, 1}, std::array{stored_bytes}, range[0]);
  const uint64_t required_bytes =
      table.add_tensor(name, *type, read_sizes(table, tensor, "shape"), range[0]);
  if (required_bytes != stored_bytes) {
    table.throw_invalid(
        name, fmt::format("has {} bytes, but its shape needs {}", stored_bytes, required_bytes));
  }
  return stored_bytes;
}

void add_file_tensors(const std::string& path, ModelFile& model) {
  const SharedBytes file = map_file(path);
  std::string_view remaining = file.as_text();
  if (remaining.starts_with("version https://git-lfs")) {
    fail(ErrorCode::invalid_model, "{}: this is a Git LFS pointer: run git lfs pull", path);
  }
  const uint64_t header_bytes = remaining.size() < sizeof(uint64_t)
                                    ? UINT64_MAX
                                    : encoding::consume_value<uint64_t>(remaining);
  if (header_bytes > std::min(remaining.size(), kMaxHeaderBytes)) {
    fail(ErrorCode::invalid_model,
         "{}: the header does not fit in the file's {} bytes: it is truncated, or not safetensors",
         path, file.span.size());
  }
  const JsonDocument header(remaining.substr(0, header_bytes), path);
  if (header.get_root().get_kind() != Json::Kind::object)
    header.get_root().throw_invalid("is not an object");

  TensorTable table(path);
  uint64_t tensor_bytes = 0;
  for (const Json member : header.get_root()) {
    if (member.get_key() != "__metadata__") tensor_bytes += add_entry(table, member);
  }
  table.add_to_model(file, sizeof(uint64_t) + header_bytes, TensorTable::ByteOrder::little, model);
  if (const uint64_t data_bytes = remaining.size() - header_bytes; tensor_bytes != data_bytes) {
    fail(ErrorCode::invalid_model, "{}: {} bytes belong to no tensor, so the file is corrupted",
         path, data_bytes - tensor_bytes);
  }
}

std::vector<std::string> get_shard_names(Json weight_map) {
  if (weight_map.size() == 0) weight_map.throw_invalid("lists no tensors");
  std::set<std::string_view> names;
  for (const Json shard : weight_map) {
    if (!shard.get_string().ends_with(".safetensors") ||
        shard.get_string().find_first_of(std::string_view("/\0", 2)) != std::string_view::npos) {
      shard.throw_invalid(
          fmt::format("names '{}', which is not a safetensors file in this directory",
                      make_printable(shard.get_string())));
    }
    names.insert(shard.get_string());
  }
  return {names.begin(), names.end()};
}

void add_sharded_tensors(const std::string& index_path, ModelFile& model) {
  const JsonDocument index = JsonDocument::parse_file(index_path);
  const Json weight_map = index.get_root()["weight_map"];
  for (const std::string& shard : get_shard_names(weight_map)) {
    const std::optional<std::string> path = model.find_auxiliary_file(shard);
    if (!path) {
      fail(ErrorCode::invalid_model, "{}: the shard '{}' is missing", index_path,
           make_printable(shard));
    }
    add_file_tensors(*path, model);
  }
  for (const Json shard : weight_map) {
    if (!model.has_tensor(shard.get_key())) {
      shard.throw_invalid(fmt::format("names a tensor that is missing from '{}'",
                                      make_printable(shard.get_string())));
    }
  }
}

}  // namespace

std::vector<std::string> list_shards(const std::string& index_path) {
  return get_shard_names(JsonDocument::parse_file(index_path).get_root()["weight_map"]);
}

void add_safetensors(const std::string& directory, ModelFile& model) {
  if (const auto single_file = model.find_auxiliary_file(kSafetensorsFile))
    return add_file_tensors(*single_file, model);
  if (const auto index_path = model.find_auxiliary_file(kSafetensorsIndex))
    return add_sharded_tensors(*index_path, model);
  fail(ErrorCode::invalid_model, "{}: the directory has neither {} nor {}{}", directory,
       kSafetensorsFile, kSafetensorsIndex,
       model.find_auxiliary_file("pytorch_model.bin") ? "; Temper does not read pickled weights"
                                                      : "");
}

}  // namespace temper
