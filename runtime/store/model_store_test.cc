#include <sys/stat.h>

#include <thread>

#include "runtime/model/synthetic/synthetic.h"
#include "runtime/store/blob_writer.h"
#include "runtime/store/locate.h"
#include "runtime/store/model_name.h"
#include "runtime/store/store_testing.h"
#include "runtime/store/transaction.h"

namespace temper {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;
using testing::UnorderedElementsAre;

std::string upload_blob(const TestStore& store, std::string_view bytes) {
  BlobWriter writer(store.get_store_directory());
  writer.write(bytes);
  writer.commit(compute_digest(bytes));
  return writer.finish_digest();
}

void set_modification_time(const std::string& path, timespec time) {
  const std::array times = {time, time};
  ASSERT_EQ(utimensat(AT_FDCWD, path.c_str(), times.data(), 0), 0);
}

TEST(ModelName, RejectsPathTraversal) {
  EXPECT_EQ(ModelName::parse("library/qwen2.5").to_string(), "qwen2.5:latest");
  EXPECT_EQ(ModelName::parse("http://a.test:5000/me/m:1b").to_string(), "a.test:5000/me/m:1b");
  for (const std::string& name : std::vector<std::string>{"",
                                                          "..",
                                                          "../a",
                                                          "../a/b",
                                                          "a/../b",
                                                          "a/b/..",
                                                          "a:..",
                                                          "/a",
                                                          "/a/b",
                                                          "a/b/c/d",
                                                          "a:",
                                                          "a/",
                                                          "a:b:c",
                                                          "a b",
                                                          "a\\b",
                                                          "-a",
                                                          "a.b/c",
                                                          "a?b/c/d",
                                                          "a@b/c/d",
                                                          "é",
                                                          std::string("a\0b", 3),
                                                          std::string(81, 'a')}) {
    EXPECT_THAT([&] { ModelName::parse(name); },
                FailsWith(ErrorCode::invalid_argument, "invalid model name"))
        << name;
  }
  EXPECT_THAT([] { TestStore().has_blob("sha256:../../lock"); },
              FailsWith(ErrorCode::invalid_argument, "invalid digest"));
}

TEST(Store, SharesLayersUntilLastModelIsRemoved) {
  const TestStore store;
  const StoredModel first = store.create("first", 1);
  EXPECT_EQ(read_file(first.weights_path), read_file(store / "1.gguf"));
  EXPECT_EQ(first.details.parameter_size, "5K");
  EXPECT_EQ(first.details.family, "llama");
  store.copy_model("FIRST", "me/copy:v1");
  store.create("second", {.from = "first", .settings = {.system = "another"}});
  EXPECT_THAT(store.list_names(),
              UnorderedElementsAre("first:latest", "me/copy:v1", "second:latest"));
  EXPECT_THAT(store.list_files("blobs"), SizeIs(5));
  store.remove_model("first");
  EXPECT_EQ(store.get_model("me/copy:v1").digest, first.digest);
  store.remove_model("me/copy:v1");
  EXPECT_THAT(store.list_files("blobs"), SizeIs(3));
  store.open_weights(store.create("Second", 2));
  EXPECT_THAT(store.list_names(), ElementsAre("second:latest"));
  EXPECT_FALSE(is_file(first.weights_path));
  store.remove_model("second");
  for (const char* part : {"blobs", "manifests", "work"})
    EXPECT_THAT(store.list_files(part), IsEmpty());
  EXPECT_THAT([&] { store.get_model("first"); },
              FailsWith(ErrorCode::not_found, "'first' not found"));
}

TEST(Store, KeepsUploadsForADayAndPinnedBlobsAlways) {
  const TestStore store;
  const std::string fresh = upload_blob(store, "fresh");
  const std::string old = upload_blob(store, "old");
  set_modification_time(get_blob_path(store.get_store_directory(), old),
                        {.tv_sec = std::time(nullptr) - 90'000});
  const StoredModel model = store.create("model", 1);
  const ProgressSink sink = ignore_progress;
  const Transaction other(store.get_options(), sink);
  other.retain_layer(*model.manifest.find_layer("model"));
  store.remove_model("model");
  EXPECT_TRUE(store.has_blob(fresh));
  EXPECT_FALSE(store.has_blob(old));
  EXPECT_TRUE(is_file(model.weights_path));
}

TEST(Store, RejectsAnyLayerWithFlippedBit) {
  const TestStore store;
  const StoredModel model = store.create(
      "model",
      {.path = store.write_weights(1),
       .settings = {"{{ .Prompt }}", "system", {{"user", "hi"}}, {{"top_p", 0.5}}, {"MIT"}}});
  ASSERT_THAT(model.manifest.get_all_layers(), SizeIs(7));
  for (const Layer& layer : model.manifest.get_all_layers()) {
    flip_last_bit(get_blob_path(store.get_store_directory(), layer.digest));
    EXPECT_THAT([&] { locate_model("model", store.get_options()); },
                FailsWith(ErrorCode::invalid_model, "does not match its digest"));
    EXPECT_THAT([&] { store.copy_model("model", "copy"); },
                FailsWith(ErrorCode::invalid_model, "corrupted"));
    flip_last_bit(get_blob_path(store.get_store_directory(), layer.digest));
  }
  EXPECT_EQ(locate_model("model", store.get_options()), model.weights_path);
}

TEST(Store, DetectsModifiedLargeBlobWithRestoredMtime) {
  const TestStore store;
  const StoredModel model = store.create("model", 1, 180'000);
  ASSERT_THAT(store.list_files("verified"), SizeIs(1));
  store.open_weights(model);
  struct stat before{};
  ASSERT_EQ(stat(model.weights_path.c_str(), &before), 0);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  flip_last_bit(model.weights_path);
  set_modification_time(model.weights_path, before.st_mtim);
  EXPECT_THAT([&] { store.open_weights(model); }, FailsWith(ErrorCode::invalid_model, "corrupted"));
  store.open_weights(store.create("model", {.path = store / "1.gguf"}));
  store.remove_model("model");
  EXPECT_THAT(store.list_files("verified"), IsEmpty());
}

TEST(Store, ToleratesEmptyManifest) {
  const TestStore store;
  const StoredModel corrupted = store.create("corrupted", 1);
  store.copy_model("corrupted", "intact");
  write_file_atomically(store.get_store_directory() + "/manifests/local/library/corrupted/latest",
                        "");
  EXPECT_THAT(store.list_names(), ElementsAre("intact:latest"));
  EXPECT_THAT([&] { store.get_model("corrupted"); },
              FailsWith(ErrorCode::invalid_model, "corrupted/latest"));
  store.remove_model("intact");
  EXPECT_TRUE(is_file(corrupted.weights_path));
  store.remove_model("corrupted");
  EXPECT_FALSE(store.contains("corrupted"));
}

TEST(Store, ReadsOllamaStoreWithoutWritingToIt) {
  const TestStore ollama("registry.test");
  const StoredModel ollama_model = ollama.create("theirs:1b", 1);
  ollama.copy_model("theirs:1b", "someone/tuned");
  ollama.copy_model("theirs:1b", "other.test/someone/else");
  const std::vector<std::string> blobs = ollama.list_files("blobs");

  const TestStore store("", ollama.get_store_directory());
  EXPECT_THAT(store.list_names(), UnorderedElementsAre("theirs:1b", "someone/tuned:latest",
                                                       "other.test/someone/else:latest"));
  EXPECT_FALSE(store.contains("someone/else"));
  EXPECT_EQ(locate_model("theirs:1b", store.get_options()), ollama_model.weights_path);
  EXPECT_THAT([&] { store.remove_model("theirs:1b"); },
              FailsWith(ErrorCode::invalid_argument, "only reads"));

  store.create("theirs:1b", {.from = "theirs:1b", .settings = {.system = "mine"}});
  EXPECT_EQ(store.get_model("theirs:1b").settings.system, "mine");
  EXPECT_THAT(store.list_names(), testing::Contains("registry.test/library/theirs:1b"));
  store.open_weights(store.get_model("theirs:1b"));
  store.remove_model("theirs:1b");
  EXPECT_TRUE(store.get_model("theirs:1b").is_read_only);
  EXPECT_EQ(ollama.list_files("blobs"), blobs);
}

TEST(Create, InheritsAndMergesSettings) {
  const TestStore store;
  store.create("base", {.path = store.write_weights(1),
                        .settings = {"{{ .Prompt }}",
                                     "old",
                                     {{"user", "hi"}},
                                     {{"top_p", 0.5}, {"seed", int64_t{1}}},
                                     {"MIT"}}});
  const ModelSettings settings =
      store
          .create("base", {.from = "base",
                           .settings = {.system = "new",
                                        .parameters = {{"seed", int64_t{2}}},
                                        .licenses = {"MIT", "BSD"}}})
          .settings;
  EXPECT_EQ(settings.go_template, "{{ .Prompt }}");
  EXPECT_EQ(to_json(settings.parameters), R"({"seed":2,"top_p":0.5})");
  EXPECT_THAT(settings.licenses, ElementsAre("MIT", "BSD"));
  const auto chat = [&](const std::vector<ChatMessage>& messages) {
    std::string text;
    for (const ChatMessage& message : build_full_chat(settings, messages))
      text += message.content + ";";
    return text;
  };
  EXPECT_EQ(chat({{"user", "go"}}), "new;hi;go;");
  EXPECT_EQ(chat({{"system", "own"}, {"user", "go"}}), "own;hi;go;");
}

TEST(Create, TakesUploadsAndQuantizes) {
  const TestStore store;
  write_gguf(store / "tiny.gguf", make_synthetic_model("tiny-llama", "f16"));
  const std::string digest = upload_blob(store, read_file(store / "tiny.gguf"));
  EXPECT_EQ(store.create("f16", {.files = {{"tiny.gguf", digest}}}).manifest.layers[0].digest,
            digest);
  const StoredModel small = store.create("q8", {.from = "f16", .quantize = "Q8_0"});
  EXPECT_EQ(small.details.quantization, "Q8_0");
  EXPECT_EQ(store.open_weights(small).get_tensor("blk.0.attn_q.weight").type.element,
            ElementType::q8_0);
  EXPECT_THAT([&] { store.create("bad", {.files = {{"../a.gguf", digest}}}); },
              FailsWith(ErrorCode::invalid_argument, "invalid file name"));
  EXPECT_THAT([&] { store.create("bad", {.files = {{"a.gguf", compute_digest("")}}}); },
              FailsWith(ErrorCode::invalid_argument, "not been uploaded"));
  EXPECT_THAT([&] { BlobWriter(store.get_store_directory()).commit(digest); },
              FailsWith(ErrorCode::invalid_argument, "digest mismatch"));
  store.expect_blobs_match_digests();
}

TEST(Create, PreservesOldModelOnError) {
  const TestStore store;
  const StoredModel old = store.create("model", 1);
  const std::string weights = read_file(store / "1.gguf");
  write_file_atomically(store / "truncated.gguf", weights.substr(0, weights.size() - 40));
  EXPECT_THAT([&] { store.create("model", {.path = store / "truncated.gguf"}); },
              FailsWith(ErrorCode::invalid_model, "weight"));
  EXPECT_THAT([&] { store.create("model", {.from = "model", .settings = {"{{ if }}"}}); },
              FailsWith(ErrorCode::invalid_model, "line 1"));
  EXPECT_EQ(store.get_model("model").digest, old.digest);
}

TEST(Create, RejectsAModelThatCannotRunBeforeStoringIt) {
  const TestStore store;
  const std::string path = store.write_weights(1);
  EXPECT_THAT(
      [&] {
        store.create("model", {.path = path, .settings = {.parameters = {{"temperature", -5.0}}}});
      },
      FailsWith(ErrorCode::invalid_argument, "temperature is -5"));
  write_file_atomically(path, make_unsupported_weights(read_file(path)));
  EXPECT_THAT([&] { store.create("model", {.path = path}); },
              FailsWith(ErrorCode::unsupported, "mamba"));
  EXPECT_THAT(store.list_files("blobs"), IsEmpty());
}

TEST(Store, DeferredVerificationSurvivesRemovalAndDetectsCorruption) {
  const TestStore store;
  for (const bool is_corrupted : {false, true}) {
    const StoredModel model = store.create("model", 1, 180'000);
    WeightsVerification verification;
    store.open_weights(model, &verification);
    if (is_corrupted) flip_last_bit(model.weights_path);
    store.remove_model("model");
    if (is_corrupted) {
      EXPECT_THAT([&] { verification.wait(); }, FailsWith(ErrorCode::invalid_model, "corrupted"));
    } else {
      verification.wait();
      EXPECT_TRUE(verification.poll());
    }
  }
}

}  // namespace
}  // namespace temper
