#include "fuzz/check/request_check.h"

#include <algorithm>
#include <list>

#include "fuzz/check/completion_check.h"
#include "fuzz/check/failure.h"
#include "fuzz/check/sampler_check.h"
#include "runtime/text/unicode.h"

namespace temper::fuzz {
namespace {

// The longest piece of a synthetic vocabulary, even with each byte replaced by U+FFFD.
constexpr size_t kMaxTokenBytes = 32;
constexpr uint64_t kMaxPackingStepCount = 16;
constexpr uint64_t kMaxRecordedLogitCount = uint64_t{1} << 24;

// One active request. Its callbacks run with allocation faults armed, so they must not allocate.
struct Client {
  Client(const TraceRequest& trace_request, std::vector<Token> prompt, const ModelCase& model,
         uint64_t seed)
      : request(trace_request) {
    const uint64_t context_length = model.context_length;
    completion.seed = seed;
    completion.logits.reserve(
        std::min(kMaxRecordedLogitCount,
                 std::min(request.max_tokens, context_length) * model.vocabulary_size));
    completion.prompt = std::move(prompt);
    completion.tokens.reserve(context_length + 2);
    logits.tokens.reserve(completion.prompt.size() + context_length + 2);
    logits.tokens.assign(completion.prompt.begin(), completion.prompt.end());
    logits.row_hashes.reserve(context_length + 2);
    completion.text.reserve((context_length + 2) * kMaxTokenBytes);
  }

  Request make_engine_request() {
    return {.prompt = completion.prompt,
            .sampling = make_sampling_options(request.sampling, completion.seed),
            .max_tokens = request.max_tokens,
            .stop_strings = request.stop_strings,
            .constraints = {.logit_biases = make_token_biases(request.sampling)},
            .cancel = cancel.get_token(),
            .on_text =
                [this](std::string_view text) {
                  has_bad_chunk |=
                      text.empty() || unicode::get_valid_prefix_size(text) < text.size();
                  has_bad_chunk |= finish_count > 0;
                  completion.text += text;
                },
            .on_end =
                [this](const Ending& result) {
                  ++finish_count;
                  completion.reason = result.reason;
                  completion.tokens.assign(result.tokens.begin(), result.tokens.end());
                  error = result.error;
                },
            .on_token =
                [this](Token token, std::span<const float> row) {
                  if (!completion.tokens.empty()) logits.tokens.push_back(completion.tokens.back());
                  logits.add_row(row);
                  if (completion.logits.size() + row.size() <= completion.logits.capacity()) {
                    completion.logits.insert(completion.logits.end(), row.begin(), row.end());
                  }
                  completion.tokens.push_back(token);
                }};
  }

  const TraceRequest& request;
  std::stop_source cancel;
  uint64_t step_count = 0;
  Completion completion;
  RecordedRows logits;
  std::optional<Error> error;
  int finish_count = 0;
  bool has_bad_chunk = false;
};

class RequestReplayer {
 public:
  RequestReplayer(ModelFixture& fixture, Model& model, const Tokenizer& tokenizer)
      : fixture_(fixture),
        tokenizer_(tokenizer),
        may_pack_(!model.is_packed()),
        random_(fixture.test_case.graphs.front().seed, "requests"),
        // With a fixed cost, draft lengths do not depend on the clock.
        engine_(model, tokenizer, {.token_cost = 0}) {}

  std::vector<RecordedRows> replay_requests() {
    for (const TraceRequest& request : fixture_.model.requests) {
      for (uint64_t step = 0; !running_.empty() && (step < request.delay_step_count || is_full());
           ++step) {
        run_step();
      }
      start_request(request);
    }
    while (!running_.empty()) run_step();
    if (engine_.step()) throw Failure(Check::sequence_leak, "a finished request is still active");
    std::vector<RecordedRows> logits;
    for (const Client& client : finished_) {
      check_stream(client);
      if (!client.logits.row_hashes.empty()) logits.push_back(client.logits);
    }
    return logits;
  }

 private:
  bool is_full() const { return running_.size() == fixture_.model.sequence_count; }

  std::vector<Token> build_prompt(const TraceRequest& request) const {
    std::vector<Token> prompt;
    if (!finished_.empty()) {
      const Completion& last = finished_.back().completion;
      prompt = last.prompt;
      prompt.insert(prompt.end(), last.tokens.begin(), last.tokens.end());
      prompt.resize(std::min<size_t>(prompt.size(), request.prefix_token_count));
    }
    for (const int64_t token : request.prompt) {
      prompt.push_back(static_cast<Token>(std::clamp<int64_t>(token, -1, INT32_MAX)));
    }
    return prompt;
  }

  std::optional<ErrorCode> get_expected_rejection(std::span<const Token> prompt) const {
    if (prompt.size() > fixture_.model.context_length) return ErrorCode::limit_exceeded;
    const auto is_unknown = [&](Token token) {
      return token < 0 || std::cmp_greater_equal(token, fixture_.model.vocabulary_size);
    };
    if (prompt.empty() || std::ranges::any_of(prompt, is_unknown)) {
      return ErrorCode::invalid_argument;
    }
    return std::nullopt;
  }

  void start_request(const TraceRequest& request) {
    Client& client =
        running_.emplace_back(request, build_prompt(request), fixture_.model, random_.next());
    const std::optional<ErrorCode> expected_error =
        get_expected_rejection(client.completion.prompt);
    const uint64_t previous_fault_count = fixture_.get_fired_fault_count();
    Request engine_request = client.make_engine_request();
    try {
      fixture_.host_fault.run_armed([&] { engine_.start(std::move(engine_request)); });
    } catch (const Error& error) {
      if (error.code() != expected_error &&
          !fixture_.is_caused_by_fault(error.code(), previous_fault_count))
        throw;
      running_.pop_back();
      return;
    }
    if (!expected_error) return;
    throw Failure(Check::missing_error,
                  fmt::format("a prompt of {} tokens was accepted; expected error {}",
                              client.completion.prompt.size(), get_name(*expected_error)));
  }

  void run_step() {
    // Each step processes at least one token of the oldest request, or packs a chunk of weights.
    const uint64_t max_step_count =
        fixture_.model.sequence_count * (fixture_.model.context_length + 2) +
        (may_pack_ ? kMaxPackingStepCount : 0);
    for (Client& client : running_) {
      if (client.step_count == client.request.cancel_after_step_count) client.cancel.request_stop();
      if (++client.step_count <= max_step_count) continue;
      throw Failure(Check::request_progress,
                    fmt::format("a request has not finished after {} steps", max_step_count));
    }
    const uint64_t previous_fault_count = fixture_.get_fired_fault_count();
    fixture_.host_fault.run_armed([&] { engine_.step(); });
    for (auto next = running_.begin(); next != running_.end();) {
      const auto client = next++;
      if (client->finish_count == 0 && client->cancel.stop_requested()) {
        throw Failure(Check::cancellation, "a cancelled request is still active after a step");
      }
      if (client->finish_count == 0) {
        check_withheld_text(tokenizer_, client->request, client->completion);
        continue;
      }
      check_finished_request(*client, previous_fault_count);
      finished_.splice(finished_.end(), running_, client);
    }
  }

  static void check_stream(const Client& client) {
    if (client.finish_count == 1 && !client.has_bad_chunk) return;
    throw Failure(Check::completion_stream,
                  client.has_bad_chunk
                      ? "a text chunk is empty, late or not valid UTF-8"
                      : fmt::format("expected 1 on_end call, got {}", client.finish_count));
  }

  void check_finished_request(const Client& client, uint64_t previous_fault_count) {
    check_stream(client);
    if (client.error) {
      const ErrorCode code = client.error->code();
      const bool is_expected = (code == ErrorCode::out_of_memory &&
                                fixture_.is_caused_by_fault(code, previous_fault_count)) ||
                               fixture_.is_caused_by_corruption(*client.error);
      if (!is_expected) throw Error(*client.error);
      fixture_.record_expected_error(*client.error);
    }
    const FinishReason reason = client.completion.reason;
    if ((reason == FinishReason::cancelled && !client.cancel.stop_requested()) ||
        (reason == FinishReason::failed) != client.error.has_value()) {
      throw Failure(
          Check::finish_reason,
          fmt::format("finish reason '{}' matches no cancellation or error", get_name(reason)));
    }
    check_completion(fixture_, tokenizer_, client.request, client.completion);
  }

  ModelFixture& fixture_;
  const Tokenizer& tokenizer_;
  bool may_pack_;
  Random random_;
  // Declared before the engine, whose destructor finishes the remaining requests.
  std::list<Client> running_;
  std::list<Client> finished_;
  Engine engine_;
};

}  // namespace

std::vector<RecordedRows> check_requests(ModelFixture& fixture, Model& model,
                                         const Tokenizer& tokenizer) {
  const auto get_free_memory = [&] {
    uint64_t bytes = 0;
    for (const Device* gpu : fixture.rig.get_gpus()) bytes += gpu->get_available_memory();
    return bytes;
  };
  const uint64_t free_at_load = get_free_memory();
  auto logits = RequestReplayer(fixture, model, tokenizer).replay_requests();
  if (fixture.test_case.rig.kind != RigKind::simulated || get_free_memory() >= free_at_load) {
    return logits;
  }
  throw Failure(Check::load_reservation,
                fmt::format("serving took {} bytes of the GPUs that were not reserved at load",
                            free_at_load - get_free_memory()));
}

}  // namespace temper::fuzz
