#include "runtime/store/pull.h"

#include <latch>

#include "runtime/store/retry.h"
#include "runtime/store/store_testing.h"
#include "runtime/store/transaction.h"
#include "runtime/text/unicode.h"

namespace temper {
namespace {

using testing::IsEmpty;

// The registry has a newer version of a model that is in the store.
class PullTest : public testing::Test {
 protected:
  using Handler = std::function<std::string(const LoopbackRequest&)>;

  bool is_weights_request(const LoopbackRequest& request) const {
    return request.contains(expected_.manifest.find_layer("model")->digest);
  }

  // Returns a handler that uses `handler` for the weights layer, and serves everything else
  // correctly.
  Handler override_weights_response(const Handler& handler) const {
    return [=, this](const LoopbackRequest& request) {
      return is_weights_request(request) ? handler(request)
                                         : origin_.handle_registry_request(request);
    };
  }

  Handler make_correct_handler() const {
    return
        [this](const LoopbackRequest& request) { return origin_.handle_registry_request(request); };
  }

  void run_pull(const Handler& handler, const PullOptions& options = {},
                const ProgressSink& progress = ignore_progress) {
    handler_ = handler;
    pull_model(store_, "model", options, progress);
  }

  void expect_model(const StoredModel& expected) const {
    const StoredModel model = store_.get_model("model");
    EXPECT_EQ(model.digest, expected.digest);
    store_.open_weights(model);
    store_.expect_blobs_match_digests();
  }

  std::vector<size_t> get_weights_request_offsets() const {
    std::vector<size_t> offsets;
    for (const LoopbackRequest& request : server_.get_requests()) {
      if (is_weights_request(request)) offsets.push_back(request.get_start_offset());
    }
    return offsets;
  }

  std::string make_truncated_response(size_t bytes, const LoopbackRequest& request) const {
    const std::string response = origin_.handle_registry_request(request);
    return response.substr(0, response.find("\r\n\r\n") + 4 + bytes);
  }

  std::string make_challenge(const LoopbackRequest& request) const {
    return request.make_response(
        401, "",
        fmt::format("WWW-Authenticate: Bearer realm=\"{}/token\",service=\"here\"\r\n",
                    server_.get_url()));
  }

  const TestStore origin_;
  const StoredModel expected_ = origin_.create("model", 2);
  const std::string weights_ = read_file(expected_.weights_path);
  Handler handler_;
  std::latch release_stalled_server_{1};  // Unblocks a handler that simulates a stall.
  const LoopbackServer server_{
      [this](const LoopbackRequest& request) { return handler_(request); }};
  const TestStore store_{server_.get_url()};
  const StoredModel old_ = store_.create("model", 1);
};

TEST_F(PullTest, ReplacesTheModelAndReportsEachStep) {
  std::vector<std::string> lines;
  run_pull(make_correct_handler(), {},
           [&](const Progress& progress) { lines.push_back(to_json(progress)); });
  expect_model(expected_);
  EXPECT_EQ(store_.list_files("blobs"), origin_.list_files("blobs"));
  EXPECT_THAT(store_.list_files("downloads"), IsEmpty());
  EXPECT_TRUE(server_.get_requests().front().contains(kManifestType));
  const std::string& digest = expected_.manifest.layers[0].digest;
  EXPECT_EQ(lines.front(), R"({"status":"pulling manifest"})");
  EXPECT_THAT(lines, testing::Contains(fmt::format(
                         R"({{"status":"pulling {0}","digest":"{1}","total":{2},"completed":{2}}})",
                         digest.substr(7, 12), digest, weights_.size())));
  EXPECT_EQ(lines.back(), R"({"status":"success"})");
}

TEST_F(PullTest, ReportsMissingRegistryAndModel) {
  handler_ = make_correct_handler();
  EXPECT_THAT([] { pull_model(TestStore(), "model", {}, ignore_progress); },
              FailsWith(ErrorCode::invalid_argument, "set TEMPER_REGISTRY"));
  EXPECT_THAT([&] { pull_model(store_, "model:nope", {}, ignore_progress); },
              FailsWith(ErrorCode::not_found, "file does not exist"));
}

TEST_F(PullTest, FetchesOnlyMissingOrCorruptedLayers) {
  run_pull(make_correct_handler());
  run_pull(make_correct_handler());
  EXPECT_EQ(get_weights_request_offsets().size(), 1);
  for (const Layer& layer : expected_.manifest.get_all_layers())
    flip_last_bit(get_blob_path(store_.get_store_directory(), layer.digest));
  run_pull(make_correct_handler());
  expect_model(expected_);
}

TEST_F(PullTest, ResumesAfterEachDrop) {
  run_pull(override_weights_response([&](const LoopbackRequest& request) {
    return make_truncated_response(weights_.size() / 3 + 1, request);
  }));
  expect_model(expected_);
  EXPECT_THAT(get_weights_request_offsets(),
              testing::ElementsAre(0, weights_.size() / 3 + 1, 2 * (weights_.size() / 3 + 1)));
}

TEST_F(PullTest, ResumesInALaterCallEvenIfRangesAreIgnored) {
  EXPECT_THAT(
      [&] {
        run_pull(override_weights_response([&](const LoopbackRequest& request) {
          return request.get_start_offset() == 0 ? make_truncated_response(1000, request)
                                                 : request.make_response(403);
        }));
      },
      FailsWith(ErrorCode::not_found, "403"));
  expect_model(old_);
  run_pull(override_weights_response(
      [&](const LoopbackRequest& request) { return request.make_response(200, weights_); }));
  expect_model(expected_);
  EXPECT_THAT(get_weights_request_offsets(), testing::ElementsAre(0, 1000, 1000));
}

TEST_F(PullTest, FollowsRedirectsWithoutLeakingToken) {
  const LoopbackServer other_host([&](const LoopbackRequest& request) {
    return request.contains("Authorization") ? request.make_response(400)
                                             : request.make_range_response(weights_);
  });
  for (const int status : {301, 302, 303, 307, 308}) {
    for (const std::string& target : {other_host.get_url() + "/far", std::string("/near")}) {
      store_.remove_model("model");
      run_pull([&](const LoopbackRequest& request) {
        if (request.contains("/token?service=here&scope=repository:library/model:pull")) {
          return request.make_response(200, R"({"token":"pass"})");
        }
        if (!request.contains("Bearer pass")) return make_challenge(request);
        if (request.contains("/near")) return request.make_range_response(weights_);
        if (!is_weights_request(request)) return origin_.handle_registry_request(request);
        return request.make_response(status, "moved", "Location: " + target + "\r\n");
      });
      expect_model(expected_);
    }
  }
  EXPECT_EQ(other_host.get_requests().size(), 5);
}

TEST_F(PullTest, RetriesAfterStall) {
  const LoopbackServer unresponsive_server([&](const LoopbackRequest&) {
    release_stalled_server_.wait();
    return "";
  });
  run_pull(override_weights_response([&](const LoopbackRequest& request) {
             if (get_weights_request_offsets().size() > 1)
               return origin_.handle_registry_request(request);
             return request.make_response(307, "",
                                          "Location: " + unresponsive_server.get_url() + "\r\n");
           }),
           {.stall_timeout = std::chrono::seconds(1)});
  release_stalled_server_.count_down();
  expect_model(expected_);
}

TEST_F(PullTest, IsCancelledWhileRegistryIsUnresponsive) {
  const std::stop_source stop;
  const Handler stall = override_weights_response([&](const LoopbackRequest&) {
    stop.request_stop();
    release_stalled_server_.wait();
    return "";
  });
  EXPECT_THAT(
      [&] {
        run_pull(stall, {.cancel = stop.get_token(), .stall_timeout = std::chrono::hours(1)});
      },
      FailsWith(ErrorCode::cancelled, "cancelled"));
  release_stalled_server_.count_down();
  expect_model(old_);
}

TEST_F(PullTest, RejectsIncorrectBlobResponses) {
  std::string flipped = weights_;
  flipped[2000] ^= 1;
  const auto make_fixed_handler = [&](int status, const std::string& body,
                                      const std::string& headers = "") {
    return override_weights_response([=](const LoopbackRequest& request) {
      return request.make_response(status, body, headers);
    });
  };
  for (const Handler& bad_response :
       {make_fixed_handler(200, flipped), make_fixed_handler(200, weights_ + "more"),
        make_fixed_handler(200, "<html>Please sign in</html>"), make_fixed_handler(200, ""),
        make_fixed_handler(206, weights_, "Content-Range: bytes 99-9999/10000\r\n")}) {
    EXPECT_THROW(run_pull(bad_response), Error);
    expect_model(old_);
  }
  // Bytes that the bad responses left in the partial file must not break the next attempt.
  run_pull(make_correct_handler());
  expect_model(expected_);
}

TEST_F(PullTest, RejectsInvalidManifests) {
  struct BadManifest {
    std::string manifest;
    std::string message;
    std::string headers;
  };
  const std::string& valid_manifest = expected_.manifest_text;
  const std::string size = fmt::format("\"size\":{}", weights_.size());
  const auto replace_in_manifest = [&](std::string_view from, std::string_view to) {
    return unicode::replace_all(valid_manifest, from, to);
  };
  for (const BadManifest& bad_response : std::vector<BadManifest>{
           {"<html>", "not valid"},
           {valid_manifest, "manifest is corrupted",
            "Docker-Content-Digest: " + compute_digest("") + "\r\n"},
           {replace_in_manifest("sha256:", "sha256:../"), "sha256:HEX"},
           {replace_in_manifest(size, "\"size\":-1"), "out of range"},
           {replace_in_manifest(size, "\"size\":1000000000000000"), "does not fit"},
           {replace_in_manifest(size, "\"size\":100"), "of a file of 100"},
           {replace_in_manifest("image.model", "image.tensor"), "no GGUF weights"},
           {valid_manifest + std::string(Manifest::kMaxBytes, ' '), "longer than"}}) {
    const Handler handler = [&](const LoopbackRequest& request) {
      return request.contains("/manifests/")
                 ? request.make_response(200, bad_response.manifest, bad_response.headers)
                 : origin_.handle_registry_request(request);
    };
    EXPECT_THAT([&] { run_pull(handler); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(bad_response.message)));
    expect_model(old_);
  }
}

TEST_F(PullTest, FetchesALayerOnceForManyCallers) {
  handler_ = make_correct_handler();
  {
    std::vector<std::jthread> callers(4);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] { pull_model(store_, "model", {}, ignore_progress); });
    }
  }
  expect_model(expected_);
  EXPECT_EQ(get_weights_request_offsets().size(), 1);
}

TEST_F(PullTest, RetriesTimeoutsAndRateLimits) {
  const std::array statuses = {408, 429, 503, 429, 408};
  run_pull(override_weights_response([&](const LoopbackRequest& request) {
    const size_t index = get_weights_request_offsets().size() - 1;
    return index < statuses.size() ? request.make_response(statuses[index])
                                   : origin_.handle_registry_request(request);
  }));
  expect_model(expected_);
  EXPECT_THAT(
      [&] {
        run_pull([](const auto& request) {
          return request.make_response(429, "", "Retry-After: 86400\r\n");
        });
      },
      FailsWith(ErrorCode::limit_exceeded, "try again in 86400 s"));
}

TEST_F(PullTest, WaitsForRetryAfterUnlessCancelled) {
  const auto make_rate_limiter = [&](int delay_seconds) {
    return override_weights_response([=, this](const LoopbackRequest& request) {
      if (get_weights_request_offsets().size() > 2) return origin_.handle_registry_request(request);
      return request.make_response(429, "", fmt::format("Retry-After: {}\r\n", delay_seconds));
    });
  };
  const std::stop_source stop;
  const std::jthread canceller([&] {
    while (get_weights_request_offsets().empty()) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    stop.request_stop();
  });
  EXPECT_THAT([&] { run_pull(make_rate_limiter(500), {.cancel = stop.get_token()}); },
              FailsWith(ErrorCode::cancelled, "cancelled"));
  const Stopwatch stopwatch;
  run_pull(make_rate_limiter(1));
  EXPECT_GE(stopwatch.get_elapsed(), Seconds(1));
  expect_model(expected_);
}

TEST_F(PullTest, RenewsATokenThatExpiresWithinALayer) {
  int token_count = 0;
  std::string valid_token = "none";
  run_pull([&](const LoopbackRequest& request) {
    if (request.contains("/token?")) {
      valid_token = fmt::format("token{}", ++token_count);
      return request.make_response(200, fmt::format(R"({{"token":"{}"}})", valid_token));
    }
    if (!request.contains("Bearer " + valid_token)) return make_challenge(request);
    if (!is_weights_request(request)) return origin_.handle_registry_request(request);
    valid_token = "expired";
    return make_truncated_response(weights_.size() / 3 + 1, request);
  });
  expect_model(expected_);
  EXPECT_EQ(token_count, 4);
}

TEST_F(PullTest, GivesUpIfARenewedTokenIsRejected) {
  EXPECT_THAT(
      [&] {
        run_pull([&](const LoopbackRequest& request) {
          return request.contains("/token?") ? request.make_response(200, R"({"token":"a"})")
                                             : make_challenge(request);
        });
      },
      FailsWith(ErrorCode::not_found, "401"));
}

TEST_F(PullTest, RejectsAnUnsupportedArchitectureBeforeItsWeights) {
  const ProgressSink sink = ignore_progress;
  const Transaction transaction(origin_.get_options(), sink);
  const std::string weights = make_unsupported_weights(read_file(origin_.write_weights(3, 40'000)));
  const Layer layer = transaction.add_text(fmt::format("{}model", kLayerTypePrefix), weights);
  // If the config does not name the architecture, the metadata at the start of the weights does.
  for (const auto& [family, max_bytes] :
       {std::pair{"mamba", size_t{0}}, {"", weights.size() / 2}}) {
    const Layer config =
        transaction.add_text(std::string(kConfigType), ModelDetails{.family = family}.to_json({}));
    transaction.commit(ModelName::parse("model"), Manifest{config, {layer}}.to_json());
    uint64_t received_bytes = 0;
    const ProgressSink count_bytes = [&](const Progress& progress) {
      if (progress.digest == layer.digest) received_bytes = progress.completed;
    };
    EXPECT_THAT([&] { run_pull(make_correct_handler(), {}, count_bytes); },
                FailsWith(ErrorCode::unsupported, "mamba"));
    EXPECT_LE(received_bytes, max_bytes);
    EXPECT_FALSE(store_.has_blob(layer.digest));
    EXPECT_THAT(store_.list_files("downloads"), IsEmpty());
    expect_model(old_);
  }
}

TEST(RetryTest, FollowsTheHubsScheduleAndHeaders) {
  using std::chrono::seconds;
  const auto get_delay = [](const HttpResponse& response, int retry_count = 0) {
    return compute_retry_delay(response, retry_count, {});
  };
  for (int retry_count = 0; const int delay : {1, 2, 4, 8, 8})
    EXPECT_EQ(get_delay({503}, retry_count++), seconds(delay));
  EXPECT_EQ(get_delay({503}, 5), std::nullopt);
  EXPECT_EQ(get_delay({429, {{"retry-after", "3"}}}), seconds(4));
  EXPECT_EQ(get_delay({503, {{"retry-after", "Wed, 21 Oct 2015 07:28:00 GMT"}}}, 3), seconds(1));
  EXPECT_EQ(get_delay({429, {{"ratelimit", R"("api"; r=0; t=55)"}, {"retry-after", "3"}}}),
            seconds(56));
  EXPECT_EQ(get_delay({429, {{"ratelimit", R"("api";r=7;t=55)"}}}), seconds(1));
}

}  // namespace
}  // namespace temper
