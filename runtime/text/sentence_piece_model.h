// Reads tokenizer.model, which is SentencePiece's ModelProto in protobuf's encoding.
#pragma once

#include <string>

#include "runtime/text/vocabulary.h"

namespace temper {

struct SentencePieceModel {
  Vocabulary vocabulary;  // With no pipeline and no added tokens.
  bool add_dummy_prefix = true;
};

// Throws `unsupported`, naming the field, unless the file at `path` is BPE without normalization.
SentencePieceModel read_sentence_piece_model(const std::string& path);

}  // namespace temper
