#include "runtime/store/modelfile.h"

#include "runtime/base/error_testing.h"

namespace temper {
namespace {

CreateSpec parse_modelfile_text(const TemporaryDirectory& directory, std::string_view text) {
  write_file_atomically(directory / "Modelfile", text);
  return read_modelfile(directory / "Modelfile");
}

TEST(Modelfile, ParsesHandWrittenSyntax) {
  const TemporaryDirectory directory;
  const CreateSpec spec =
      parse_modelfile_text(directory,
                           "\uFEFF# A comment\r\n  from\tbase:1b  # why\r\n"
                           "TEMPLATE \"\"\"{{ if eq .Prompt \"a\" }}\r\n#{{ end }}\r\n\"\"\"  \r\n"
                           "SYSTEM You are #1 \r\nPARAMETER Temperature .5 # cool\r\n"
                           "PARAMETER stop \"a b\" # one\r\nPARAMETER stop ###\r\n"
                           "PARAMETER mirostat 1\r\nMESSAGE User \"Say \"hi\"\"");
  EXPECT_EQ(spec.from, "base:1b");
  EXPECT_EQ(spec.settings.go_template, "{{ if eq .Prompt \"a\" }}\n#{{ end }}\n");
  EXPECT_EQ(spec.settings.system, "You are #1");
  EXPECT_EQ(to_json(spec.settings.parameters), R"({"stop":["a b","###"],"temperature":0.5})");
  EXPECT_EQ(to_json(spec.settings.messages), R"([{"role":"user","content":"Say \"hi\""}])");
  EXPECT_EQ(parse_modelfile_text(directory, "FROM ./a b.gguf").path, directory / "./a b.gguf");
}

TEST(Modelfile, ErrorNamesTheLine) {
  const TemporaryDirectory directory;
  for (const auto& [line, message] : std::vector<std::pair<std::string, std::string>>{
           {"SYSTEM \"\"\"open\n", "no line ends with the closing quote"},
           {"SYSTEM\nSYSTEM a", "the value is missing"},
           {"PARAMETER top_p 0,5", "top_p is '0,5'"},
           {"PARAMETER top_p nan", "top_p is 'nan'"},
           {"PARAMETER num_ctx 4k", "num_ctx is '4k'"},
           {"PARAMETER heat 1", "unknown parameter 'heat'"},
           {"MESSAGE robot hi", "the role 'robot'"},
           {"TEMPLATE {{ .Prompt", "the template, line 1"},
           {"FROM b", "there is a second FROM"},
           {"PARAMETER temperature -5", "temperature is -5"},
           {"SYSTEM \"a\nPARAMETER top_k 1\nPARAMETER stop \"b\"", "the opening \" is not closed"},
           {"SYSTEM \"a\ntemplate \"b\"", "the opening \" is not closed"},
           {"SYSTEM \"a\nLICENSE the \"MIT\"", "the opening \" is not closed"},
           {"SYSTEM \"\"\"a\nTEMPLATE \"\"\"b\nc\"\"\"", R"(the opening """ is not closed)"},
           {"hello", "'HELLO' is none of"}}) {
    const std::string text = "FROM a\n\n" + line;
    EXPECT_THAT([&] { parse_modelfile_text(directory, text); },
                FailsWith(ErrorCode::invalid_argument, "line 3: " + message));
  }
  EXPECT_THAT([&] { parse_modelfile_text(directory, ""); },
              FailsWith(ErrorCode::invalid_argument, "no FROM"));
  EXPECT_THAT([&] { parse_modelfile_text(directory, "FROM a\nADAPTER b"); },
              FailsWith(ErrorCode::unsupported, "ADAPTER"));
}

TEST(Modelfile, AcceptsWhatOllamaAcceptsOrExports) {
  const TemporaryDirectory directory;
  const CreateSpec spec =
      parse_modelfile_text(directory,
                           "FROM hf.co/a/b:c.gguf\nREQUIRES 0.24.0\nCAPABILITY tools\nPARAMETER "
                           "low_vram true\nPARAMETER f16_kv true\n"
                           "PARAMETER use_mlock false\nPARAMETER draft_num_predict 4\nLICENSE "
                           "\"a\nLICENSE TERMS\nfrom here\"\n"
                           "SYSTEM \"\"\"Example:\nPARAMETER stop \"b\"\n\"\"\"");
  EXPECT_EQ(spec.from, "hf.co/a/b:c.gguf");
  EXPECT_EQ(to_json(spec.settings.parameters), R"({"draft_num_predict":4})");
  EXPECT_EQ(spec.settings.licenses.at(0), "a\nLICENSE TERMS\nfrom here");
  EXPECT_EQ(spec.settings.system, "Example:\nPARAMETER stop \"b\"\n");
}

// Covers every concatenation of up to four fragments.
TEST(Modelfile, ExportIsLosslessOrFails) {
  const TemporaryDirectory directory;
  const std::array<std::string, 7> fragments = {"\"",        R"(""")", "\n",  " #",
                                                "\nSYSTEM ", "\r",     "\xff"};
  std::vector<std::string> texts = {""};
  for (size_t index = 0; texts.size() < 2801; ++index) {
    for (const std::string& fragment : fragments) texts.push_back(texts[index] + fragment);
  }
  std::erase_if(texts, [](const std::string& text) {
    try {
      write_modelfile("base", {.licenses = {text}});
      return false;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("LICENSE"));
      EXPECT_TRUE(text.find_first_of("\"\r\xff") != std::string::npos ||
                  text.ends_with("\nSYSTEM "));
      return true;
    }
  });
  EXPECT_GT(texts.size(), 300);
  const CreateSpec spec =
      parse_modelfile_text(directory, write_modelfile("/a #b", {.licenses = texts}));
  EXPECT_EQ(spec.path, "/a #b");
  EXPECT_EQ(spec.settings.system, "");
  EXPECT_EQ(spec.settings.licenses, texts);
}

TEST(Modelfile, ExportKeepsWhatOnlyOllamaUses) {
  StoredModel model;
  model.weights_path = "/blobs/weights";
  model.details.renderer = "qwen3.5";
  model.manifest.layers = {
      {fmt::format("{}adapter", kLayerTypePrefix), "sha256:" + std::string(64, 'a')}};
  EXPECT_EQ(write_modelfile(model),
            fmt::format("FROM /blobs/weights\nADAPTER /blobs/sha256-{}\nRENDERER qwen3.5\n",
                        std::string(64, 'a')));
}

}  // namespace
}  // namespace temper
