#include "fuzz/case/text_case.h"

namespace temper::reference {

std::string_view get_name(TokenizerFamily family) {
  switch (family) {
    case TokenizerFamily::gpt2: return "gpt2";
    case TokenizerFamily::smollm: return "smollm";
    case TokenizerFamily::llama3: return "llama3";
    case TokenizerFamily::qwen2: return "qwen2";
    case TokenizerFamily::sentence_piece: return "sentence_piece";
    case TokenizerFamily::word_piece: break;
  }
  return "word_piece";
}

std::string_view get_name(Normalization normalization) {
  switch (normalization) {
    case Normalization::none: break;
    case Normalization::nfc: return "NFC";
    case Normalization::nfd: return "NFD";
    case Normalization::nfkc: return "NFKC";
    case Normalization::nfkd: return "NFKD";
    case Normalization::lowercase: return "Lowercase";
  }
  return "none";
}

}  // namespace temper::reference

namespace temper::fuzz {

std::string_view get_name(LogitPattern pattern) {
  switch (pattern) {
    case LogitPattern::normal: break;
    case LogitPattern::peaked: return "peaked";
    case LogitPattern::ties: return "ties";
    case LogitPattern::ascending: return "ascending";
    case LogitPattern::descending: return "descending";
  }
  return "normal";
}

std::string_view get_name(VocabularySource source) {
  switch (source) {
    case VocabularySource::gguf: break;
    case VocabularySource::json: return "json";
    case VocabularySource::converted: return "converted";
  }
  return "gguf";
}

}  // namespace temper::fuzz
