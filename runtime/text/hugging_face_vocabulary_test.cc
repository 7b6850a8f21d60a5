// Each expected list of ids is that of transformers' AutoTokenizer for the same files.
#include <algorithm>
#include <map>
#include <set>

#include "runtime/base/error_testing.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/vocabulary.h"

namespace temper {
namespace {

using testing::ElementsAre;

constexpr std::string_view kMetaspace =
    R"("pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first",
                         "split": false})";
// The ids: <unk> 0, <s> 1, ▁ 2, h 3, i 4, hi 5, ▁hi 6, é 7, Ġ 8.
constexpr std::string_view kBpeModel = R"("model": {"type": "BPE", "unk_token": "<unk>",
    "vocab": {"<unk>": 0, "<s>": 1, "▁": 2, "h": 3, "i": 4, "hi": 5, "▁hi": 6, "é": 7, "Ġ": 8},
    "merges": ["h i", ["▁", "hi"]]})";
constexpr std::string_view kWordPieceTokenizer = R"({
    "normalizer": {"type": "BertNormalizer"}, "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "model": {"type": "WordPiece", "unk_token": "[UNK]", "vocab": {"[UNK]": 0, "[CLS]": 1,
        "[SEP]": 2, "caf": 3, "cafe": 4, "##s": 5, ",": 6, "中": 7, "s": 8}}})";

class DirectoryTokenizerTest : public testing::Test {
 protected:
  void save_file(std::string_view name, std::string_view contents) const {
    write_file_atomically(directory / name, contents);
  }
  void save_bpe(std::string_view members) const {
    save_file("tokenizer.json", fmt::format("{{{}, {}}}", members, kBpeModel));
  }
  ModelFile open_directory() const { return open_model_metadata(directory.get_path()); }

  ModelFile convert_directory(int64_t row_count = 20) const {
    Metadata metadata;
    write_gguf_vocabulary(read_hugging_face_vocabulary(open_directory()), row_count, metadata);
    if (const auto source = find_chat_template(open_directory())) {
      metadata.set("tokenizer.chat_template", *source);
    }
    return {ModelFormat::gguf, metadata};
  }

  // Expects `text` to encode to `ids`, both from the directory and after conversion to GGUF.
  void expect_ids(std::string_view text, const std::vector<Token>& ids) const {
    for (const ModelFile& model : {open_directory(), convert_directory()}) {
      EXPECT_EQ(load_tokenizer(model)->encode_prompt(text, ControlTokens::parsed), ids)
          << model.get_name() << ": " << text;
    }
  }

  void expect_chat_ids(std::string_view content, const std::vector<Token>& ids) const {
    for (const ModelFile& model : {open_directory(), convert_directory()}) {
      const auto tokenizer = load_tokenizer(model);
      const std::array messages = {ChatMessage{"user", std::string(content)}};
      EXPECT_EQ(load_chat_template(model, *tokenizer)->encode(*tokenizer, messages), ids);
    }
  }

  void expect_unsupported(const std::string& key) const {
    EXPECT_THAT([&] { load_tokenizer(open_directory()); }, FailsWith(ErrorCode::unsupported, key));
  }

  TemporaryDirectory directory;
};

TEST_F(DirectoryTokenizerTest, ByteLevelWithDigitsAndBos) {
  save_file("tokenizer.json", R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true},
      {"type": "ByteLevel", "add_prefix_space": false}]},
    "added_tokens": [{"id": 5, "content": "<s>", "special": true}],
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [5]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}]},
    "model": {"type": "BPE", "vocab": {"a": 0, "Ġ": 1, "1": 2, "Ġa": 3, "11": 4},
              "merges": [["Ġ", "a"], "1 1"]}})");
  expect_ids("a a11", {5, 0, 3, 2, 2});
  EXPECT_EQ(convert_directory().get_metadata().get<std::string>("tokenizer.ggml.pre"), "smollm");
}

TEST_F(DirectoryTokenizerTest, SentencePieceWithByteFallback) {
  save_file("tokenizer.json", R"({"normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": ["a a", "▁ a"],
              "vocab": {"<0x0A>": 0, "▁": 1, "a": 2, "▁a": 3, "aa": 4}}})");
  expect_ids("aa a\n", {1, 4, 3, 0});
}

TEST_F(DirectoryTokenizerTest, WordPiece) {
  save_file("tokenizer.json", kWordPieceTokenizer);
  expect_ids("CAF\u00c9\x01S,cafx中中 cafe" + std::string(100, 's'), {1, 4, 5, 6, 0, 7, 7, 0, 2});
}

TEST_F(DirectoryTokenizerTest, ConversionPreservesPrependSchemeAndNfc) {
  save_bpe(fmt::format(R"({}, "normalizer": {{"type": "NFC"}},
      "added_tokens": [{{"id": 1, "content": "<s>", "special": true}}])",
                       kMetaspace));
  expect_ids("hi<s>hi", {6, 1, 5});
  expect_ids("<s> hie\u0301", {1, 6, 7});
}

TEST_F(DirectoryTokenizerTest, ConversionPreservesByteLevelPrefixSpace) {
  save_bpe(R"("pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true})");
  expect_ids("hi", {8, 5});
}

TEST_F(DirectoryTokenizerTest, ConversionPreservesAddedTokenFlags) {
  save_bpe(R"("normalizer": {"type": "Lowercase"}, "added_tokens": [
      {"id": 9, "content": "<l>", "lstrip": true}, {"id": 10, "content": "<r>", "rstrip": true},
      {"id": 11, "content": "ih", "single_word": true},
      {"id": 12, "content": "<x>", "normalized": false}])");
  expect_ids("h <L> <r>\n h", {3, 9, 0, 10, 3});
  expect_ids("ih iih", {11, 0, 4, 4, 3});
  expect_ids("<x><X>", {12, 0, 0, 0});
}

// With scores in place of merges, "a" and "bc" would merge too.
TEST_F(DirectoryTokenizerTest, ConversionPreservesMergePairs) {
  save_file("tokenizer.json", R"({"model": {"type": "BPE", "merges": ["b c", "a b", "ab c"],
      "vocab": {"a": 0, "b": 1, "c": 2, "ab": 3, "bc": 4, "abc": 5}}})");
  expect_ids("abc", {0, 4});
}

TEST_F(DirectoryTokenizerTest, SplitBehaviorsAndUnknownFusion) {
  const std::map<std::string, std::vector<Token>> ids_by_behavior = {
      {"Removed", {4}},
      {"Isolated", {3, 3, 4}},
      {"MergedWithPrevious", {3, 3, 4}},
      {"MergedWithNext", {3, 5}},
      {"Contiguous", {3, 3, 4}}};
  for (const auto& [behavior, ids] : ids_by_behavior) {
    save_bpe(fmt::format(
        R"("pre_tokenizer": {{"type": "Split", "pattern": {{"String": "h"}}, "behavior": "{}"}})",
        behavior));
    expect_ids("hhi", ids);
  }
  save_file("tokenizer.json", R"({"model": {"type": "BPE", "merges": [], "fuse_unk": true,
      "unk_token": "?", "vocab": {"a": 0, "?": 1}}})");
  expect_ids("axyza", {0, 1, 0});
}

TEST_F(DirectoryTokenizerTest, ConfigurationFilesAddTokens) {
  save_bpe(kMetaspace);
  save_file("added_tokens.json", R"({"<old>": 9})");
  save_file("special_tokens_map.json", R"({"pad_token": {"content": "<pad>", "lstrip": true}})");
  expect_ids("<old> <pad>", {9, 10});
  save_file("tokenizer_config.json", R"({"eos_token": "<end>", "additional_special_tokens": ["<x>"],
      "added_tokens_decoder": {"9": {"content": "<think>", "special": false}}})");
  expect_ids("<think><end><x>", {9, 10, 11});
  EXPECT_TRUE(load_tokenizer(convert_directory())->is_stop_token(10));
}

TEST_F(DirectoryTokenizerTest, LastDeclarationOfSpecialTokenDecidesItsFlags) {
  save_bpe(kMetaspace);
  save_file("special_tokens_map.json",
            R"({"bos_token": "<s>", "pad_token": {"content": "<s>", "lstrip": true}})");
  expect_ids("hi <s>", {6, 1});
}

TEST_F(DirectoryTokenizerTest, ClassOptionsOverrideTokenizerJson) {
  save_bpe(fmt::format(R"({}, "added_tokens": [{{"id": 1, "content": "<s>"}}])", kMetaspace));
  save_file("tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizer", "legacy": true})");
  expect_ids("<s>hi", {1, 6});
  save_file("tokenizer_config.json",
            R"({"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": false})");
  expect_ids("hi", {5});

  save_file("tokenizer.json", kWordPieceTokenizer);
  save_file("tokenizer_config.json",
            R"({"tokenizer_class": "BertTokenizer", "do_lower_case": false})");
  expect_ids("S s", {1, 0, 8, 2});
  save_file("sentence_bert_config.json", R"({"do_lower_case": true})");
  expect_ids("S s", {1, 8, 8, 2});
  save_file("tokenizer_config.json", R"({"tokenizer_class": "Custom", "do_lower_case": false})");
  expect_unsupported("tokenizer_class");
}

TEST_F(DirectoryTokenizerTest, TemplateGetsNamedTokensAndAloneDecidesOnBos) {
  save_bpe(R"("post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["h", 3]})");
  save_file("tokenizer_config.json", R"({"eos_token": "<end>", "turn_token": "<turn>",
      "chat_template": "{{ turn_token }}{{ messages[0].content }}{{ eos_token }}"})");
  expect_chat_ids("hi", {10, 5, 9});
}

TEST_F(DirectoryTokenizerTest, NormalizationCannotTurnMessageIntoControlToken) {
  save_bpe(R"("normalizer": {"type": "Lowercase"}, "added_tokens": [
      {"id": 9, "content": "ih", "special": true, "normalized": true},
      {"id": 7, "content": "é", "special": true}])");
  save_file("chat_template.jinja", "{{ messages[0].content }}ih");
  expect_chat_ids("ih", {4, 3, 9});
  expect_chat_ids("IH", {4, 3, 9});
}

// llama.cpp requires one token per embedding row, and distinct texts.
TEST_F(DirectoryTokenizerTest, TokenListSuitsLlamaCppAndLosesNoToken) {
  save_file("tokenizer.json", kWordPieceTokenizer);
  save_file("added_tokens.json", R"({"s": 8, "<extra>": 9})");
  const ModelFile model = convert_directory(9);
  const auto texts =
      model.get_metadata().get<std::vector<std::string_view>>("tokenizer.ggml.tokens");
  EXPECT_EQ(texts.size(), 9);
  EXPECT_EQ(std::set(texts.begin(), texts.end()).size(), 9);
  EXPECT_THAT(load_tokenizer(model)->encode("s<extra>", ControlTokens::as_text), ElementsAre(8, 9));
}

TEST_F(DirectoryTokenizerTest, NormalTokenWithStopTextRemainsNormal) {
  save_file("tokenizer.json", R"({"pre_tokenizer": {"type": "ByteLevel"},
      "model": {"vocab": {"<|endoftext|>": 0, "<": 1}, "merges": []}})");
  expect_ids("<|endoftext|>", {1});
  EXPECT_FALSE(load_tokenizer(convert_directory())->is_stop_token(0));
}

TEST_F(DirectoryTokenizerTest, UnsupportedOptionIsRejectedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("normalizer": {"type": "Precompiled"})", "'normalizer': Precompiled"},
      {R"("normalizer": {"type": "NFC", "new_option": 1})", "new_option"},
      {R"("pre_tokenizer": {"type": "UnicodeScripts"})", "UnicodeScripts"},
      {R"("pre_tokenizer": {"type": "Metaspace", "replacement": "_"})", "replacement"},
      {R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a&&b]"}})", "&&"},
      {R"("decoder": {"type": "CTC"})", "decoder"},
      {R"("post_processor": {"type": "TemplateProcessing", "single": [{"Sequence": {"type_id": 1}}]})",
       "type_id"},
      {R"("new_stage": {})", "new_stage"}};
  for (const auto& [members, key] : cases) {
    save_bpe(members);
    expect_unsupported(key);
  }
  save_bpe(kMetaspace);
  save_file("tokenizer_config.json", R"({"split_special_tokens": true})");
  expect_unsupported("split_special_tokens");
  save_file("tokenizer.json", R"({"model": {"type": "BPE", "dropout": 0.1}})");
  expect_unsupported("dropout");
}

TEST_F(DirectoryTokenizerTest, RunawayPatternAndReplacementExceedLimits) {
  const auto encode_text = [&] {
    load_tokenizer(open_directory())->encode(std::string(60, 'a') + "!", ControlTokens::as_text);
  };
  save_bpe(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a|aa)+$"}})");
  EXPECT_THAT(encode_text, FailsWith(ErrorCode::limit_exceeded, "pattern fails"));
  save_bpe(fmt::format(
      R"("normalizer": {{"type": "Replace", "pattern": {{"String": "a"}}, "content": "{}"}})",
      std::string(1000, 'a')));
  EXPECT_THAT(encode_text, FailsWith(ErrorCode::limit_exceeded, "Replace"));
}

}  // namespace
}  // namespace temper
