#include "runtime/store/hub.h"

#include <atomic>
#include <future>
#include <map>

#include "runtime/base/error_testing.h"
#include "runtime/base/file.h"
#include "runtime/store/digest.h"
#include "runtime/store/hub_cache.h"
#include "runtime/store/hub_testing.h"
#include "runtime/store/locate.h"
#include "runtime/store/pull.h"
#include "runtime/store/store_testing.h"

namespace temper {
namespace {

using testing::ElementsAre;

constexpr std::string_view kCommit = "0123456789abcdef0123456789abcdef01234567";

std::string hash_contents(Digest digest, std::string_view contents) {
  digest.update(contents);
  return digest.finish();
}

// A mock hub. Like the real one, it serves small files itself and redirects large ones to a storage
// host.
class HubTest : public testing::Test {
 protected:
  enum class FailureMode { none, drops_connection, ignores_ranges, flips_a_bit, sends_too_much };

  static std::string make_counting_text() {
    std::string text;
    for (int number = 0; number < 20'000; ++number) text += std::to_string(number);
    return text;
  }

  std::string handle_hub_request(const LoopbackRequest& request) {
    const std::scoped_lock lock(mutex);
    if (request.get_path() == "/api/models/owner/name") {
      std::string list;
      for (const auto& [name, contents] : files)
        list += fmt::format(R"(,{{"rfilename":"{}"}})", name);
      return request.make_response(
          200, fmt::format(R"({{"sha":"{}","siblings":[{}]}})", commit, list.substr(1)));
    }
    for (const auto& [name, contents] : files) {
      if (request.get_path() != fmt::format("/owner/name/resolve/{}/{}", commit, name)) continue;
      if (name.ends_with(".gguf") && contents.starts_with("GGUF")) {
        return request.make_range_response(
            contents, fmt::format("ETag: \"{}\"\r\n", get_digest_hex(compute_digest(contents))));
      }
      if (contents != weights) {
        return request.make_range_response(
            contents,
            fmt::format("ETag: W/\"{}\"\r\n",
                        hash_contents(Digest::make_git_blob_sha1(contents.size()), contents)));
      }
      return request.make_response(
          302, "moved",
          fmt::format("Location: {}/blob\r\nX-Linked-Size: {}\r\nX-Linked-ETag: \"{}\"\r\n",
                      storage.get_url(), weights.size(),
                      hash_contents(Digest::make_sha256(), weights)));
    }
    return request.make_response(401, "", "X-Error-Message: Invalid username or password.\r\n");
  }

  std::string handle_storage_request(const LoopbackRequest& request) const {
    std::string contents = failure_mode == FailureMode::sends_too_much ? weights + "more" : weights;
    if (failure_mode == FailureMode::flips_a_bit) contents[50'000] ^= 1;
    if (failure_mode == FailureMode::ignores_ranges) return request.make_response(200, contents);
    const std::string response = request.make_range_response(contents, "ETag: \"other\"\r\n");
    return failure_mode == FailureMode::drops_connection ? response.substr(0, 10'000) : response;
  }

  std::string locate(std::string_view name = "hf.co/owner/name") const {
    return locate_model(name, options);
  }
  std::string get_weights_path() const {
    return directory / fmt::format("hf.co/owner/name/{}/model.safetensors", kCommit);
  }

  // Cancels a download midway, which leaves a partial file.
  void interrupt_download() {
    failure_mode = FailureMode::drops_connection;
    options.progress = [](const DownloadProgress& progress) {
      if (progress.completed_bytes > 20'000) fail(ErrorCode::cancelled, "enough");
    };
    EXPECT_THAT([&] { locate(); }, FailsWith(ErrorCode::cancelled, "enough"));
    EXPECT_FALSE(is_file(get_weights_path()));
    options.progress = nullptr;
    failure_mode = FailureMode::none;
  }

  void set_served_files(std::map<std::string, std::string> served,
                        std::string_view revision = kCommit) {
    const std::scoped_lock lock(mutex);
    files = std::move(served);
    commit = revision;
  }

  // Pulls the model into `store`, and returns the files that it downloaded.
  std::vector<std::string> pull_into(const TestStore& store) const {
    const size_t first_index = hub.get_requests().size();
    pull_model(store, "hf.co/owner/name", {}, ignore_progress);
    const std::vector<LoopbackRequest> requests = hub.get_requests();
    std::vector<std::string> names;
    for (const LoopbackRequest& request : std::span(requests).subspan(first_index + 1)) {
      const std::string path = request.get_path();
      if (!request.is_head()) names.push_back(path.substr(path.rfind('/') + 1));
    }
    return names;
  }

  const std::string weights = make_counting_text();
  std::mutex mutex;
  std::string commit{kCommit};
  std::map<std::string, std::string> files = {
      {"config.json", "{}"}, {"model.safetensors", weights}, {"pytorch_model.bin", "unwanted"}};
  std::atomic<FailureMode> failure_mode = FailureMode::none;
  TemporaryDirectory directory;
  LoopbackServer storage{[this](const auto& request) { return handle_storage_request(request); }};
  LoopbackServer hub{[this](const auto& request) { return handle_hub_request(request); }};
  StoreOptions options = {
      .directory = directory.get_path(), .endpoint = hub.get_url(), .token = "secret"};
};

TEST(DigestTest, GivesKnownValues) {
  EXPECT_EQ(hash_contents(Digest::make_sha256(), "abc"),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(hash_contents(Digest::make_git_blob_sha1(0), ""),
            "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391");
}

TEST_F(HubTest, DownloadsWhatIsNeededAndThenWorksOffline) {
  const std::string path = locate();
  EXPECT_THAT(list_directory(path), ElementsAre("config.json", "model.safetensors"));
  EXPECT_EQ(read_file(get_weights_path()), weights);
  const size_t requests = hub.get_requests().size();
  EXPECT_EQ(locate("https://huggingface.co/owner/name:latest"), path);
  EXPECT_EQ(hub.get_requests().size(), requests);
}

TEST_F(HubTest, SendsTokenOnlyToHub) {
  locate();
  for (const auto& request : hub.get_requests()) EXPECT_TRUE(request.contains("Bearer secret"));
  ASSERT_FALSE(storage.get_requests().empty());
  for (const auto& request : storage.get_requests()) EXPECT_FALSE(request.contains("secret"));
}

TEST_F(HubTest, RetriesDroppedConnections) {
  failure_mode = FailureMode::drops_connection;
  locate();
  EXPECT_EQ(read_file(get_weights_path()), weights);
}

TEST_F(HubTest, ResumesInALaterRun) {
  interrupt_download();
  locate();
  EXPECT_GT(storage.get_requests().back().get_start_offset(), 20'000);
  EXPECT_EQ(read_file(get_weights_path()), weights);
}

TEST_F(HubTest, ResumesFromAServerThatIgnoresRanges) {
  interrupt_download();
  failure_mode = FailureMode::ignores_ranges;
  locate();
  EXPECT_EQ(read_file(get_weights_path()), weights);
}

TEST_F(HubTest, RestartsIfPartialFileIsCorrupted) {
  interrupt_download();
  const std::string digest = hash_contents(Digest::make_sha256(), weights).substr(0, 16);
  write_file_atomically(fmt::format("{}.{}.partial", get_weights_path(), digest), "rubbish");
  locate();
  EXPECT_EQ(storage.get_requests().rbegin()[1].get_start_offset(), 7);
  EXPECT_EQ(read_file(get_weights_path()), weights);
}

TEST_F(HubTest, NeverPublishesCorruptedDownload) {
  for (const FailureMode mode : {FailureMode::flips_a_bit, FailureMode::sends_too_much}) {
    failure_mode = mode;
    EXPECT_THAT([&] { locate(); }, FailsWith(ErrorCode::invalid_model, "model.safetensors"));
    EXPECT_FALSE(is_file(get_weights_path()));
  }
  failure_mode = FailureMode::none;
  EXPECT_EQ(read_file(locate() + "/model.safetensors"), weights);
}

TEST_F(HubTest, ConcurrentCallersDownloadOnce) {
  auto other = std::async(std::launch::async, [&] { return locate(); });
  EXPECT_EQ(locate(), other.get());
  EXPECT_EQ(storage.get_requests().size(), 2);  // One HEAD and one GET.
}

TEST_F(HubTest, DownloadsShardsAndParts) {
  set_served_files({{"model.safetensors.index.json",
                     R"({"weight_map":{"a":"1.safetensors","b":"2.safetensors"}})"},
                    {"1.safetensors", "one"},
                    {"2.safetensors", "two"},
                    {"Q8_0/m-Q8_0-00001-of-00002.gguf", "first"},
                    {"Q8_0/m-Q8_0-00002-of-00002.gguf", "second"}});
  const std::string path = locate();
  EXPECT_EQ(read_file(path + "/2.safetensors"), "two");
  EXPECT_EQ(read_file(locate("hf.co/owner/name:q8_0")), "first");
  EXPECT_EQ(read_file(path + "/Q8_0/m-Q8_0-00002-of-00002.gguf"), "second");
}

TEST_F(HubTest, KeepsNamesInsideTheStore) {
  set_served_files({{"../../../../up.gguf", "x"}, {"/root.gguf", "x"}});
  EXPECT_THAT([&] { locate(); }, FailsWith(ErrorCode::not_found, "no safetensors or GGUF"));
  set_served_files(
      {{"model.safetensors.index.json", R"({"weight_map":{"a":"../up.safetensors"}})"}});
  EXPECT_THAT([&] { locate(); }, FailsWith(ErrorCode::invalid_model, "../up.safetensors"));
  set_served_files({{"m.gguf", "x"}}, "../../..");
  EXPECT_THAT([&] { locate(); }, FailsWith(ErrorCode::invalid_model, "not a commit"));
  for (const char* name :
       {"hf.co/../name", "hf.co/owner", "hf.co/a/b/c", "hf.co/a/b:../c", "hf.co/a/b:"}) {
    EXPECT_THAT([&] { locate(name); }, FailsWith(ErrorCode::invalid_argument, "OWNER/NAME"));
  }
  EXPECT_THAT(list_directory(directory.get_path()), ElementsAre("hf.co"));
}

TEST_F(HubTest, AccessDeniedErrorMentionsToken) {
  EXPECT_THAT([&] { locate("hf.co/owner/other"); }, FailsWith(ErrorCode::not_found, "HF_TOKEN"));
}

TEST_F(HubTest, ListsAndRemovesEachDownloadSeparately) {
  interrupt_download();
  EXPECT_THAT(list_hub_downloads(options), testing::SizeIs(1));
  set_served_files({{"m-Q8_0.gguf", "eight"}, {"m-F16.gguf", "sixteen"}}, std::string(40, 'a'));
  const std::string retained_path = locate("hf.co/owner/name:f16");
  const std::string removed_path = locate("hf.co/owner/name:q8_0");
  EXPECT_THAT(list_hub_downloads(options),
              ElementsAre(testing::FieldsAre("hf.co/owner/name:F16", 7, testing::_),
                          testing::FieldsAre("hf.co/owner/name:Q8_0", 5, testing::_)));
  const ModelStore store(options);
  store.remove_model("hf.co/owner/name:q8_0");
  EXPECT_FALSE(is_file(removed_path));
  EXPECT_TRUE(is_file(retained_path));
  EXPECT_THAT([&] { store.remove_model("hf.co/owner/name:q8_0"); },
              FailsWith(ErrorCode::not_found, "not found"));
  store.remove_model("hf.co/owner/name:F16");
  EXPECT_THAT(list_directory(directory / "hf.co"), testing::IsEmpty());
}

TEST_F(HubTest, PullAppliesSettingsAndDownloadsOnlyWhatChanged) {
  const TestStore store("", "", hub.get_url());
  std::map<std::string, std::string> served = {{"m-Q8_0.gguf", read_file(store.write_weights(1))},
                                               {"template", "<{{ .Prompt }}>"},
                                               {"system", "old"},
                                               {"params", R"({"top_k":3,"stop":["<"]})"}};
  set_served_files(served);
  EXPECT_THAT(pull_into(store), ElementsAre("template", "system", "params", "m-Q8_0.gguf"));
  const StoredModel model = store.get_model("hf.co/owner/name");
  EXPECT_EQ(model.settings.go_template, "<{{ .Prompt }}>");
  EXPECT_EQ(to_json(model.settings.parameters), R"({"stop":["<"],"top_k":3})");

  served["README.md"] = "new";
  set_served_files(served, std::string(40, 'a'));
  EXPECT_THAT(pull_into(store), testing::IsEmpty());
  flip_last_bit(model.weights_path);
  EXPECT_THAT(pull_into(store), testing::Contains("m-Q8_0.gguf"));
  store.open_weights(model);

  served["system"] = "new";
  set_served_files(served, std::string(40, 'b'));
  EXPECT_THAT(pull_into(store), ElementsAre("template", "system", "params"));
  EXPECT_EQ(store.get_model("hf.co/owner/name").settings.system, "new");
}

TEST_F(HubTest, PullRejectsAnUnsupportedArchitectureBeforeItsWeights) {
  const TestStore store("", "", hub.get_url());
  set_served_files({{"config.json", R"({"model_type":"mamba"})"}, {"model.safetensors", weights}});
  EXPECT_THAT([&] { pull_into(store); },
              FailsWith(ErrorCode::unsupported,
                        fmt::format("hf.co/owner/name/{}/config.json: key 'model_type'", kCommit)));
  for (const LoopbackRequest& request : storage.get_requests()) EXPECT_TRUE(request.is_head());
  set_served_files({{"m.gguf", make_unsupported_weights(read_file(store.write_weights(1)))}});
  EXPECT_THAT([&] { pull_into(store); }, FailsWith(ErrorCode::unsupported, "mamba"));
  EXPECT_THAT(store.list_files("downloads"), testing::IsEmpty());
  EXPECT_THAT(store.list_files("blobs"), testing::IsEmpty());
}

TEST(HubNameTest, DefaultsToTheNearestQuant) {
  const auto choose = [](const std::vector<std::string>& files) {
    return choose_gguf({"owner/name", ""}, files);
  };
  EXPECT_THAT(choose({"m-F16.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf"}), ElementsAre("m-Q8_0.gguf"));
  EXPECT_THAT(choose({"m-IQ1_S.gguf", "m-Q4_0.gguf", "m-Q8_0.gguf"}), ElementsAre("m-Q4_0.gguf"));
  EXPECT_THAT(choose({"mmproj-F16.gguf", "model.gguf"}), ElementsAre("model.gguf"));
}

TEST(HubNameTest, MatchesQuantAsSeparateWord) {
  const std::vector<std::string> files = {"m-BF16.gguf", "m-Q6_K_L.gguf", "m-UD-Q4_K_M.gguf",
                                          "m.Q6_K.gguf", "m-q4_k_m.gguf", "mmproj-F16.gguf",
                                          "m-IQ4_0.gguf"};
  const auto choose = [&](const char* quant) { return choose_gguf({"owner/name", quant}, files); };
  EXPECT_THAT(choose(""), ElementsAre("m-q4_k_m.gguf"));
  EXPECT_THAT(choose("Q6_K"), ElementsAre("m.Q6_K.gguf"));
  EXPECT_THAT(choose("UD-Q4_K_M"), ElementsAre("m-UD-Q4_K_M.gguf"));
  EXPECT_THAT(choose("M-BF16.GGUF"), ElementsAre("m-BF16.gguf"));
  for (const char* absent : {"F16", "Q4_0", "Q4_K"}) {
    EXPECT_THAT([&] { choose(absent); }, FailsWith(ErrorCode::not_found, "m-BF16.gguf"));
  }
}

}  // namespace
}  // namespace temper
