#include <algorithm>
#include <charconv>

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/base/mapped_file.h"
#include "runtime/formats/encoding.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/gguf_types.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

// Real files have some 50 keys, 2,000 tensors, no nested lists and 260,000 tokens.
constexpr uint64_t kMaxEntryCount = 1'000'000;
constexpr uint64_t kMaxListLength = uint64_t{1} << 26;
constexpr int kMaxListDepth = 16;
constexpr int64_t kMaxPartCount = 99'999;

// Returns a description of what a file is, given that its `bytes` do not start with the GGUF magic.
std::string_view describe_non_gguf_file(std::string_view bytes) {
  if (bytes.empty()) return "it is empty";
  if (bytes.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer: run git lfs pull";
  if (bytes.starts_with('<')) return "it looks like a web page, saved in place of the model";
  if (bytes.starts_with("PK")) return "it is a ZIP archive, as PyTorch checkpoints are";
  for (const std::string_view magic : {"lmgg", "fmgg", "tjgg"}) {
    if (bytes.starts_with(magic)) return "it is in GGML's format from before GGUF";
  }
  if (bytes.starts_with('{') || (bytes.size() > 8 && bytes[8] == '{')) {
    return "for a Hugging Face model, pass the directory that contains it";
  }
  return "it does not start with \"GGUF\"";
}

// Parses one GGUF file. Every count is checked against the remaining bytes before anything is
// allocated for it.
class GgufPart {
 public:
  // Parses the header and the metadata of the file at `path`.
  explicit GgufPart(const std::string& path)
      : file_(map_file(path)), remaining_(file_.as_text()), metadata_(path) {
    if (!remaining_.starts_with(gguf::kMagic)) {
      fail(ErrorCode::invalid_model, "{}: not a GGUF file: {}", path,
           describe_non_gguf_file(remaining_));
    }
    read_bytes(gguf::kMagic.size());
    read_version();
    tensor_count_ = read_count("tensors", kMaxEntryCount, 1);
    for (uint64_t remaining_key_count = read_count("keys", kMaxEntryCount, 1);
         remaining_key_count > 0; --remaining_key_count)
      read_metadata_entry();
    check_file_unchanged(file_);
  }

  const Metadata& get_metadata() const { return metadata_; }
  const std::string& get_path() const { return metadata_.get_source(); }
  int64_t get_tensor_count() const { return static_cast<int64_t>(tensor_count_); }

  int64_t get_part_index() const {
    const int64_t part_index = get_part_count() == 1 ? 0 : metadata_.get<int64_t>("split.no");
    if (part_index < 0 || part_index >= get_part_count())
      metadata_.throw_invalid("split.no", "is out of range");
    return part_index;
  }

  // Returns the number of parts, at least 1. Tools that merge parts leave split.count at 0.
  int64_t get_part_count() const {
    const auto part_count = metadata_.get_or<int64_t>("split.count", 1);
    if (part_count < 0 || part_count > kMaxPartCount)
      metadata_.throw_invalid("split.count", "is out of range");
    return std::max<int64_t>(part_count, 1);
  }

  // Parses the tensor table, validates it against the file size and adds its tensors to `model`.
  void add_tensors(ModelFile& model) {
    const auto alignment = metadata_.get_or<int64_t>("general.alignment", gguf::kDefaultAlignment);
    if (alignment < 1 || alignment > UINT32_MAX) {
      metadata_.throw_invalid("general.alignment", fmt::format("is out of range: {}", alignment));
    }
    const auto alignment_bytes = static_cast<uint64_t>(alignment);
    TensorTable table(get_path());
    for (uint64_t remaining_count = tensor_count_; remaining_count > 0; --remaining_count)
      read_tensor_info(table, alignment_bytes);
    const uint64_t data_start = round_up(get_offset(), alignment_bytes);
    table.add_to_model(file_, data_start, order_, model);
    const uint64_t end = round_up(data_start + table.get_data_size(), alignment_bytes);
    if (end < file_.span.size() && file_.as_text().substr(end).starts_with(gguf::kMagic)) {
      fail(ErrorCode::invalid_model,
           "{}: a second GGUF file starts at byte {}. The parts of a split model cannot be "
           "concatenated: keep them as separate files in one directory",
           get_path(), end);
    }
  }

 private:
  uint64_t get_offset() const { return file_.span.size() - remaining_.size(); }

  [[noreturn]] void throw_invalid(std::string_view problem) const {
    fail(ErrorCode::invalid_model, "{}: {} {}", get_path(), current_item_, problem);
  }

  std::string_view read_bytes(uint64_t size) {
    if (size > remaining_.size()) {
      throw_invalid(fmt::format("needs {} bytes at offset {}: the file is truncated or corrupted",
                                size, get_offset()));
    }
    const std::string_view result = remaining_.substr(0, size);
    remaining_.remove_prefix(size);
    return result;
  }

  bool is_big_endian() const { return order_ == TensorTable::ByteOrder::big; }

  // Reads a scalar of `size` bytes and returns its little-endian encoding.
  std::string_view read_scalar(size_t size) {
    const std::string_view raw = read_bytes(size);
    if (!is_big_endian()) return raw;
    swapped_value_.append(raw.rbegin(), raw.rend());
    return std::string_view(swapped_value_).substr(swapped_value_.size() - size);
  }

  template <class T>
  T read_number() {
    std::string_view raw = read_scalar(sizeof(T));
    return encoding::consume_value<T>(raw);
  }

  std::string_view read_string() {
    const std::string_view raw = read_bytes(read_number<uint64_t>());
    if (is_big_endian()) swapped_value_ += raw;
    return raw;
  }

  // Reads a count of items of at least `min_item_bytes` each. Throws if it exceeds `limit` or the
  // rest of the file.
  uint64_t read_count(std::string_view item_name, uint64_t limit, uint64_t min_item_bytes) {
    const auto declared_count = read_number<uint64_t>();
    if (declared_count > remaining_.size() / min_item_bytes) {
      throw_invalid(
          fmt::format("declares {} {}, but {} bytes follow: the file is truncated or corrupted",
                      declared_count, item_name, remaining_.size()));
    }
    if (declared_count > limit)
      throw_invalid(fmt::format("has {} {}; the limit is {}", declared_count, item_name, limit));
    return declared_count;
  }

  void read_version() {
    auto version = read_number<uint32_t>();
    if (version != 0 && (version & 0xffffffU) == 0) {
      order_ = TensorTable::ByteOrder::big;
      version >>= 24;
    }
    if (version != 2 && version != 3) {
      throw_invalid(fmt::format("has GGUF version {}; Temper reads versions 2 and 3", version));
    }
  }

  ValueType read_value_type() {
    const auto type = read_number<uint32_t>();
    if (type > static_cast<uint32_t>(ValueType::f64)) {
      throw_invalid(fmt::format("has the unknown value type {}", type));
    }
    return static_cast<ValueType>(type);
  }

  // Validates one value of `type` and advances past it. `depth` is the number of enclosing lists.
  void skip_value(ValueType type, int depth) {
    if (type == ValueType::string) {
      read_string();
    } else if (type == ValueType::list) {
      skip_list(depth + 1);
    } else if (const std::string_view raw = read_scalar(encoding::get_scalar_size(type));
               type == ValueType::boolean && raw[0] != 0 && raw[0] != 1) {
      throw_invalid("has a boolean that is neither 0 nor 1");
    }
  }

  void skip_list(int depth) {
    if (depth > kMaxListDepth)
      throw_invalid(fmt::format("nests lists more than {} deep", kMaxListDepth));
    const ValueType type = read_value_type();
    const size_t element_size = encoding::get_scalar_size(type);
    const uint64_t length =
        read_count("elements", kMaxListLength, element_size > 0 ? element_size : sizeof(uint64_t));
    for (uint64_t remaining_count = length; remaining_count > 0; --remaining_count)
      skip_value(type, depth);
  }

  void read_metadata_entry() {
    current_item_ = fmt::format("the name of key {}", metadata_.get_entries().size() + 1);
    const std::string_view key = read_string();
    if (key.empty()) throw_invalid("is empty");
    current_item_ = fmt::format("key '{}'", make_printable(key));
    if (metadata_.contains(key)) throw_invalid("is duplicated");
    const ValueType type = read_value_type();
    const uint64_t start = get_offset();
    swapped_value_.clear();
    skip_value(type, 0);
    // A copy, which stays valid if the file is overwritten.
    std::string bytes(is_big_endian() ? swapped_value_
                                      : file_.as_text().substr(start, get_offset() - start));
    metadata_.set_encoded(std::string(key), {type, SharedBytes::from_container(std::move(bytes))});
  }

  StoredType read_tensor_type() {
    const auto type = read_number<uint32_t>();
    const auto* entry = std::ranges::find(gguf::kTensorTypes, type, &gguf::TensorTypeEntry::number);
    if (entry != gguf::kTensorTypes.end()) return entry->type;
    return {"(unknown)", 1, 0};
  }

  void read_tensor_info(TensorTable& table, uint64_t alignment) {
    current_item_ = "the name of a tensor";
    const std::string_view name = read_string();
    current_item_ = fmt::format("tensor '{}'", make_printable(name));
    const auto rank = read_number<uint32_t>();
    if (rank > kMaxRank) throw_invalid(fmt::format("has {} axes; the limit is {}", rank, kMaxRank));
    // GGUF lists the fastest axis first.
    std::array<uint64_t, kMaxRank> shape{};
    for (uint32_t axis = rank; axis > 0; --axis) shape[axis - 1] = read_number<uint64_t>();
    const StoredType type = read_tensor_type();
    const auto offset = read_number<uint64_t>();
    if (offset % alignment != 0) {
      throw_invalid(
          fmt::format("is at offset {}, which is not a multiple of {}", offset, alignment));
    }
    table.add_tensor(name, type, std::span(shape).first(rank), offset);
  }

  SharedBytes file_;
  std::string_view remaining_;
  Metadata metadata_;
  TensorTable::ByteOrder order_ = TensorTable::ByteOrder::little;
  uint64_t tensor_count_ = 0;
  std::string current_item_ = "the header";  // What is being parsed, for error messages.
  std::string swapped_value_;  // In a big-endian file, the current value in little-endian order.
};

// Returns the path of the part with the zero-based `index` in the split model that contains
// `known_part`.
std::string find_part_path(const GgufPart& known_part, int64_t index) {
  const std::optional<PartName> name = PartName::parse(known_part.get_path());
  if (!name || name->part_count != known_part.get_part_count() ||
      name->number != known_part.get_part_index() + 1) {
    fail(ErrorCode::invalid_model,
         "{}: this is part {} of {} of a split model, and the others are found by name: rename it "
         "to {}",
         known_part.get_path(), known_part.get_part_index() + 1, known_part.get_part_count(),
         PartName{"NAME", 0, known_part.get_part_count()}.format_for_part(
             known_part.get_part_index() + 1));
  }
  std::string path = name->format_for_part(index + 1);
  if (!is_file(path)) {
    fail(ErrorCode::invalid_model, "{}: part {} of {} is missing: there is no {}",
         known_part.get_path(), index + 1, name->part_count, path);
  }
  return path;
}

// Returns one model with the tensors of all `parts`, which must be sorted by part index.
ModelFile merge_parts(std::vector<GgufPart>& parts) {
  const Metadata& metadata = parts.front().get_metadata();
  ModelFile model(ModelFormat::gguf, metadata);
  int64_t tensor_count = 0;
  for (int64_t index = 0; GgufPart & part : parts) {
    ++index;
    if (part.get_part_count() != std::ssize(parts) || part.get_part_index() + 1 != index) {
      fail(ErrorCode::invalid_model, "{}: this is part {} of {}; expected part {} of {}",
           part.get_path(), part.get_part_index() + 1, part.get_part_count(), index, parts.size());
    }
    part.add_tensors(model);
    tensor_count += part.get_tensor_count();
  }
  constexpr std::string_view kTensorCountKey = "split.tensors.count";
  for (const GgufPart& part : parts) {
    const auto expected_count = part.get_metadata().get_or<int64_t>(kTensorCountKey, tensor_count);
    if (parts.size() > 1 && expected_count != tensor_count) {
      part.get_metadata().throw_invalid(
          kTensorCountKey, fmt::format("is {}, but the parts contain {} tensors: they are "
                                       "from different models",
                                       expected_count, tensor_count));
    }
  }
  return model;
}

}  // namespace

std::optional<PartName> PartName::parse(std::string_view name) {
  constexpr size_t kSuffixBytes = std::string_view("-00001-of-00002.gguf").size();
  if (name.size() < kSuffixBytes) return std::nullopt;
  PartName part = {std::string(name.substr(0, name.size() - kSuffixBytes)), 0, 0};
  const char* suffix = name.data() + part.stem.size();
  std::from_chars(suffix + 1, suffix + 6, part.number);
  std::from_chars(suffix + 10, suffix + 15, part.part_count);
  if (part.number < 1 || part.number > part.part_count ||
      part.format_for_part(part.number) != name) {
    return std::nullopt;
  }
  return part;
}

std::string PartName::format_for_part(int64_t part_number) const {
  return fmt::format("{}-{:05}-of-{:05}.gguf", stem, part_number, part_count);
}

ModelFile open_gguf(const std::string& path) {
  const GgufPart given_part(path);
  if (given_part.get_part_count() > 1 && !PartName::parse(path)) {
    // Reports concatenated parts as such, before the error about the file name.
    ModelFile unused(ModelFormat::gguf, given_part.get_metadata());
    GgufPart(given_part).add_tensors(unused);
  }
  std::vector<GgufPart> parts;
  parts.reserve(given_part.get_part_count());
  for (int64_t index = 0; index < given_part.get_part_count(); ++index) {
    parts.push_back(index == given_part.get_part_index()
                        ? given_part
                        : GgufPart(find_part_path(given_part, index)));
  }
  return merge_parts(parts);
}

ModelFile open_gguf_parts(std::span<const std::string> paths) {
  if (paths.empty()) fail(ErrorCode::invalid_argument, "a model needs at least one file");
  std::vector<GgufPart> parts(paths.begin(), paths.end());
  std::ranges::sort(parts, {}, &GgufPart::get_part_index);
  return merge_parts(parts);
}

Metadata read_gguf_metadata(const std::string& path) {
  const GgufPart given_part(path);
  return given_part.get_part_index() == 0 ? given_part.get_metadata()
                                          : GgufPart(find_part_path(given_part, 0)).get_metadata();
}

}  // namespace temper
