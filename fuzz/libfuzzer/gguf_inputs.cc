// Fuzzes GGUF files, both as containers and as models that are loaded and run.

#include <algorithm>
#include <array>

#include "fuzz/libfuzzer/file_invariants.h"
#include "fuzz/libfuzzer/input_files.h"
#include "runtime/base/arithmetic.h"
#include "runtime/formats/encoding.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/gguf_types.h"
#include "runtime/model/synthetic/synthetic.h"

namespace temper::fuzz {
namespace {

constexpr std::string_view kFirstPart = "model-00001-of-00002.gguf";
constexpr std::string_view kSecondPart = "model-00002-of-00002.gguf";

// Writes seed files that use every feature of the format; Temper's own writer uses only a subset.
class SeedWriter {
 public:
  explicit SeedWriter(Random& random) : random_(random), is_big_endian_(random.next_bool(0.3)) {}

  std::string write_part(uint64_t part, uint64_t part_count) {
    constexpr uint64_t kExtraKeyCount = 3;
    bytes_ = gguf::kMagic;
    write_number(2 + random_.next_below(2), 4);
    write_number(kTensorCount, 8);
    write_number(kExtraKeyCount + 4, 8);
    const uint64_t alignment = uint64_t{1} << random_.next_below(6);
    write_key("general.alignment", ValueType::u32, alignment);
    write_key("split.no", ValueType::u16, part);
    write_key("split.count", ValueType::u16, part_count);
    write_key("split.tensors.count", ValueType::i32, kTensorCount * part_count);
    for (uint64_t index = 0; index < kExtraKeyCount; ++index) {
      write_string(fmt::format("key.{}", index));
      write_value(write_random_type(), 2);
    }
    uint64_t offset = 0;
    for (uint64_t index = 0; index < kTensorCount; ++index) {
      offset = round_up(offset + write_tensor_info(fmt::format("t{}{}", part, index), offset),
                        alignment);
    }
    bytes_.resize(round_up<uint64_t>(bytes_.size(), alignment) + offset);
    return bytes_;
  }

 private:
  static constexpr uint64_t kTensorCount = 2;

  void write_number(uint64_t bits, size_t size) {
    std::string raw;
    encoding::append_value(raw, bits);
    raw.resize(size);
    if (is_big_endian_) std::ranges::reverse(raw);
    bytes_ += raw;
  }

  void write_string(std::string_view contents) {
    write_number(contents.size(), 8);
    bytes_ += contents;
  }

  void write_key(std::string_view name, ValueType type, uint64_t bits) {
    write_string(name);
    write_number(static_cast<uint64_t>(type), 4);
    write_number(bits, encoding::get_scalar_size(type));
  }

  ValueType write_random_type() {
    const auto type =
        static_cast<ValueType>(random_.next_in_range(0, static_cast<int>(ValueType::f64)));
    write_number(static_cast<uint64_t>(type), 4);
    return type;
  }

  void write_value(ValueType type, int depth) {
    if (type == ValueType::string) {
      write_string("text");
    } else if (type == ValueType::list) {
      const ValueType element = write_random_type();
      const uint64_t length = depth == 0 ? 0 : random_.next_below(3);
      write_number(length, 8);
      for (uint64_t index = 0; index < length; ++index) write_value(element, depth - 1);
    } else {
      const bool is_small = type == ValueType::boolean || random_.next_bool(0.5);
      write_number(is_small ? random_.next_below(2) : random_.next(),
                   encoding::get_scalar_size(type));
    }
  }

  // Writes a tensor's header entry and returns the size of its data in bytes.
  uint64_t write_tensor_info(std::string_view name, uint64_t offset) {
    const gguf::TensorTypeEntry entry = random_.choose(gguf::kTensorTypes);
    const uint64_t row_count = random_.next_below(3);
    write_string(name);
    write_number(2, 4);
    write_number(entry.type.block_value_count, 8);
    write_number(row_count, 8);
    write_number(entry.number, 4);
    write_number(offset, 8);
    return row_count * entry.type.block_bytes;
  }

  Random& random_;
  bool is_big_endian_;
  std::string bytes_;
};

std::string make_gguf_seed(Random& random) {
  SeedWriter writer(random);
  if (random.next_bool(0.7)) return writer.write_part(0, 1);
  const std::string first = writer.write_part(0, 2);
  return first + kFileSeparator + writer.write_part(1, 2);
}

void check_round_trip(const ModelFile& model, const std::string& path) {
  write_gguf(path, model);
  check_invariant(get_file_size(path) == compute_gguf_size(model),
                  "a written file has the predicted size");
  const ModelFile reopened = open_gguf(path);
  check_invariant(std::ranges::equal(model.get_tensors(), reopened.get_tensors(),
                                     [](const StoredTensor& left, const StoredTensor& right) {
                                       return left.name == right.name && left.type == right.type &&
                                              left.read().as_text() == right.read().as_text();
                                     }),
                  "written tensors read back the same");
}

InputResult run_gguf(std::string_view input) {
  const InputFiles files(input, {kFirstPart, kSecondPart});
  const std::array parts = {files / kSecondPart, files / kFirstPart};
  for (const std::string& part : parts) run_allowing_rejection([&] { open_model_metadata(part); });
  run_allowing_rejection([&] { open_gguf_parts(parts); });
  return run_allowing_rejection([&] {
    const ModelFile model = open_model_file(files / kFirstPart);
    read_all_keys_and_tensors(model);
    // Writing waits for the disk, so only some inputs are written back.
    if (input.size() % 8 == 0)
      run_allowing_rejection([&] { check_round_trip(model, files / "again.gguf"); });
  });
}

std::string make_model_seed(Random& random) {
  const std::string_view architecture =
      random.choose(std::array{"llama", "gemma3", "qwen2", "qwen3", "bert", "gemma2", "phi3",
                               "qwen3moe", "gpt-oss", "nomic-bert"});
  const uint32_t expert_count = architecture == "qwen3moe" || architecture == "gpt-oss" ? 2 : 0;
  const SyntheticShape shape{"seed",
                             architecture,
                             1,
                             4,
                             4,
                             2,
                             2,
                             2,
                             6,
                             8,
                             true,
                             1e-5F,
                             100,
                             architecture == "gemma3" ? 2U : 0U,
                             expert_count,
                             expert_count / 2};
  const ModelFile synthetic = make_synthetic_model(shape, "f16", 0);
  Metadata metadata = synthetic.get_metadata();
  metadata.set<std::string>("tokenizer.ggml.model",
                            random.choose(std::array{"llama", "gpt2", "bert"}));
  metadata.set<std::string>("tokenizer.ggml.pre", "gpt-2");
  metadata.set<std::vector<std::string>>("tokenizer.ggml.tokens",
                                         {"[UNK]", "<s>", "a", "b", "ab", "<0x0A>"});
  metadata.set<std::vector<int32_t>>("tokenizer.ggml.token_type", {2, 3, 1, 1, 1, 6});
  metadata.set<std::vector<std::string>>("tokenizer.ggml.merges", {"a b"});
  ModelFile model(ModelFormat::gguf, std::move(metadata));
  for (const StoredTensor& tensor : synthetic.get_tensors()) model.add_tensor(tensor);
  const TemporaryDirectory directory;
  write_gguf(directory / "seed.gguf", model);
  return read_file(directory / "seed.gguf");
}

InputResult run_model(std::string_view input) {
  const InputFiles files(input, {"model.gguf"});
  return run_allowing_rejection([&] {
    const ModelFile model = open_model_file(files / "model.gguf");
    run_allowing_rejection([&] { exercise_tokenizer(model); });
    load_and_run_model(model);
  });
}

}  // namespace

const InputKind kGgufInput{"gguf", make_gguf_seed, run_gguf};
const InputKind kModelInput{"model", make_model_seed, run_model};

}  // namespace temper::fuzz
