#include "runtime/text/sentence_piece_model.h"

#include "runtime/base/error.h"
#include "runtime/base/file.h"
#include "runtime/base/units.h"
#include "runtime/formats/encoding.h"

namespace temper {
namespace {

// Gemma's, among the largest, has under 5 MB.
constexpr uint64_t kMaxBytes = 64 * kMiB;

// Iterates over the fields of a protobuf message.
class ProtobufReader {
 public:
  ProtobufReader(std::string_view message, std::string_view path)
      : remaining_(message), path_(path) {}

  // Advances to the next field. Returns false at the end of the message.
  bool read_next_field() {
    if (remaining_.empty()) return false;
    const uint64_t tag = read_varint();
    field_number = tag >> 3;
    integer = 0;
    bytes = {};
    switch (tag & 7) {
      case 0: integer = read_varint(); break;
      case 1: bytes = read_bytes(8); break;
      case 2: bytes = read_bytes(read_varint()); break;
      case 5: bytes = read_bytes(4); break;
      default: throw_invalid();
    }
    return true;
  }

  ProtobufReader get_submessage() const { return {bytes, path_}; }

  float get_float() const {
    if (bytes.size() != sizeof(float)) throw_invalid();
    std::string_view stored = bytes;
    return encoding::consume_value<float>(stored);
  }

  [[noreturn]] void throw_invalid() const {
    fail(ErrorCode::invalid_model, "{}: it is truncated, or not a SentencePiece model; {}", path_,
         kHowToGetTokenizerJson);
  }

  void check_supported(bool is_supported, std::string_view field, std::string_view feature) const {
    if (is_supported) return;
    fail(ErrorCode::unsupported, "{}: field '{}': {} is not supported", path_, field, feature);
  }

  uint64_t field_number = 0;
  uint64_t integer = 0;
  std::string_view bytes;

 private:
  std::string_view read_bytes(uint64_t count) {
    if (count > remaining_.size()) throw_invalid();
    const std::string_view result = remaining_.substr(0, count);
    remaining_.remove_prefix(count);
    return result;
  }

  uint64_t read_varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(read_bytes(1).front());
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    throw_invalid();
  }

  std::string_view remaining_;
  std::string_view path_;
};

void read_piece(ProtobufReader piece, Vocabulary& vocabulary) {
  enum { kText = 1, kScore, kKind };
  std::string_view text;
  float score = 0;
  uint64_t kind = 1;
  while (piece.read_next_field()) {
    if (piece.field_number == kText) text = piece.bytes;
    if (piece.field_number == kScore) score = piece.get_float();
    if (piece.field_number == kKind) kind = piece.integer;
  }
  if (kind == 0 || kind > static_cast<uint64_t>(TokenKind::byte) ||
      std::ssize(vocabulary.tokens) == Vocabulary::kMaxTokenCount) {
    piece.throw_invalid();
  }
  vocabulary.tokens.push_back(text);
  vocabulary.scores.push_back(score);
  vocabulary.kinds.push_back(static_cast<TokenKind>(kind));
}

void read_trainer_spec(ProtobufReader trainer, Vocabulary& vocabulary) {
  enum { kAlgorithm = 3, kSpaceIsSuffix = 24, kUnknown = 40, kBos, kEos };
  constexpr uint64_t kBpe = 2;
  bool is_bpe = false;
  uint64_t ids[] = {0, 1, 2};
  while (trainer.read_next_field()) {
    if (trainer.field_number == kAlgorithm) is_bpe = trainer.integer == kBpe;
    if (trainer.field_number == kSpaceIsSuffix)
      trainer.check_supported(trainer.integer == 0, "treat_whitespace_as_suffix", "true");
    if (trainer.field_number >= kUnknown && trainer.field_number <= kEos) {
      ids[trainer.field_number - kUnknown] = trainer.integer;
    }
  }
  trainer.check_supported(is_bpe, "model_type", "an algorithm other than BPE");
  const auto to_token = [&](uint64_t id) {
    return id < vocabulary.tokens.size() ? std::optional(static_cast<Token>(id)) : std::nullopt;
  };
  vocabulary.unknown = to_token(ids[0]);
  vocabulary.special.bos = to_token(ids[1]);
  vocabulary.special.eos = to_token(ids[2]);
}

// Returns add_dummy_prefix.
bool read_normalizer_spec(ProtobufReader normalizer) {
  enum { kPrecompiledCharsmap = 2, kAddDummyPrefix, kRemoveExtraWhitespaces, kEscapeWhitespaces };
  bool add_dummy_prefix = true;
  bool remove_extra_whitespaces = true;
  while (normalizer.read_next_field()) {
    const bool is_set = normalizer.integer != 0;
    if (normalizer.field_number == kPrecompiledCharsmap)
      normalizer.check_supported(normalizer.bytes.empty(), "precompiled_charsmap",
                                 "normalization by rules");
    if (normalizer.field_number == kAddDummyPrefix) add_dummy_prefix = is_set;
    if (normalizer.field_number == kRemoveExtraWhitespaces) remove_extra_whitespaces = is_set;
    if (normalizer.field_number == kEscapeWhitespaces)
      normalizer.check_supported(is_set, "escape_whitespaces", "false");
  }
  normalizer.check_supported(!remove_extra_whitespaces, "remove_extra_whitespaces", "true");
  return add_dummy_prefix;
}

void check_denormalizer_spec(ProtobufReader denormalizer) {
  constexpr uint64_t kPrecompiledCharsmap = 2;
  while (denormalizer.read_next_field()) {
    denormalizer.check_supported(
        denormalizer.field_number != kPrecompiledCharsmap || denormalizer.bytes.empty(),
        "denormalizer_spec", "denormalization by rules");
  }
}

}  // namespace

SentencePieceModel read_sentence_piece_model(const std::string& path) {
  enum { kPiece = 1, kTrainer, kNormalizer, kDenormalizer = 5 };
  if (get_file_size(path) > kMaxBytes) {
    fail(ErrorCode::invalid_model, "{}: larger than {}", path, format_bytes(kMaxBytes));
  }
  Vocabulary vocabulary;
  vocabulary.fuse_unknown = true;
  std::optional<ProtobufReader> trainer;
  std::optional<ProtobufReader> normalizer;
  ProtobufReader model(vocabulary.store_text(read_file(path, kMaxBytes)), path);
  while (model.read_next_field()) {
    if (model.field_number == kPiece) read_piece(model.get_submessage(), vocabulary);
    if (model.field_number == kTrainer) trainer = model.get_submessage();
    if (model.field_number == kNormalizer) normalizer = model.get_submessage();
    if (model.field_number == kDenormalizer) check_denormalizer_spec(model.get_submessage());
  }
  if (vocabulary.tokens.empty() || !trainer || !normalizer) model.throw_invalid();
  read_trainer_spec(*trainer, vocabulary);
  const bool add_dummy_prefix = read_normalizer_spec(*normalizer);
  return {std::move(vocabulary), add_dummy_prefix};
}

}  // namespace temper
