#include "runtime/server/runner/runner.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/base/log.h"
#include "runtime/engine/speculation/draft_model.h"
#include "runtime/model/memory_fit.h"
#include "runtime/model/model_spec.h"
#include "runtime/server/runner/protocol.h"
#include "runtime/text/pre_tokenizer_names.h"

namespace temper::server {
namespace {

// Receives requests on its own thread, so that a cancellation can interrupt a running forward pass.
class RequestQueue {
 public:
  struct QueuedRequest {
    JobId id;
    Message job;
    std::stop_token cancel;
  };

  explicit RequestQueue(const Socket& socket)
      : socket_(socket), reader_([this] { read_messages(); }) {}
  ~RequestQueue() { socket_.shut_down(); }

  // Appends the requests received by `deadline` to `requests`. Returns false after the server
  // disconnects.
  bool take_requests(std::deque<QueuedRequest>& requests, Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [&] { return is_closed_ || !arrived_.empty(); });
    std::ranges::move(arrived_, std::back_inserter(requests));
    arrived_.clear();
    return !is_closed_;
  }

  void remove_cancel_source(JobId id) {
    const std::scoped_lock lock(mutex_);
    cancel_sources_.erase(id);
  }

 private:
  void read_messages() {
    try {
      while (std::optional<Message> message = receive_message(socket_))
        enqueue_message(*std::move(message));
    } catch (const std::exception&) {
      socket_.shut_down();  // The server then fails the pending jobs.
    }
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_one();
  }

  void enqueue_message(Message message) {
    const std::scoped_lock lock(mutex_);
    if (const auto* cancel = std::get_if<Cancel>(&message)) {
      if (cancel_sources_.contains(cancel->id)) cancel_sources_[cancel->id].request_stop();
      return;
    }
    const auto* embed = std::get_if<Embed>(&message);
    const JobId id = embed != nullptr ? embed->id : std::get<Generate>(message).id;
    arrived_.push_back({id, std::move(message), cancel_sources_[id].get_token()});
    changed_.notify_one();
  }

  const Socket& socket_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<QueuedRequest> arrived_;
  std::map<JobId, std::stop_source> cancel_sources_;
  bool is_closed_ = false;
  std::jthread reader_;
};

class JobLoop {
 public:
  JobLoop(const Socket& socket, RequestQueue& queue, Model& model, const Tokenizer& tokenizer,
          DraftModel* draft_model, WeightsVerification& verification)
      : socket_(socket), queue_(queue), model_(model), verification_(verification) {
    if (!model.get_config().is_encoder)
      engine_.emplace(model, tokenizer, SpeculationOptions{draft_model});
  }

  void run() {
    while (queue_.take_requests(waiting_, get_poll_deadline())) {
      if (is_idle()) model_.pack_next_chunk();
      std::erase_if(waiting_, [&](const RequestQueue::QueuedRequest& request) {
        const bool is_cancelled = request.cancel.stop_requested();
        if (is_cancelled) finish_job({request.id, {.reason = FinishReason::cancelled}});
        return is_cancelled;
      });
      while (!waiting_.empty() && try_start(waiting_.front())) waiting_.pop_front();
      is_generating_ = engine_ && engine_->step();
      if (device_lost_error_) throw Error(*device_lost_error_);
      release_verified_results();
      socket_.send(
          send_buffer_.empty() ? encode_message(Heartbeat{}) : std::exchange(send_buffer_, ""),
          kNever);
    }
  }

 private:
  bool is_idle() const { return !is_generating_ && waiting_.empty(); }

  // Waits briefly before packing weights, so that the request that caused the load is not delayed.
  // It also polls the verification while results wait for it.
  Clock::time_point get_poll_deadline() const {
    if (!is_idle()) return {};  // The epoch: a deadline of now can still sleep for the timer slack.
    return model_.is_packed() && unverified_results_.empty()
               ? kNever
               : Clock::now() + std::chrono::milliseconds(10);
  }

  // Starts or continues the job. Returns false if it must stay at the front of the queue.
  bool try_start(RequestQueue::QueuedRequest& request) {
    try {
      return translate_bad_alloc([&] {
        auto* job = std::get_if<Embed>(&request.job);
        return job != nullptr ? embed_next_batch(*job)
                              : start_generation(std::get<Generate>(request.job), request.cancel);
      });
    } catch (const Error& error) {
      finish_job({request.id, {.reason = FinishReason::failed, .error = error}});
      return true;
    }
  }

  bool start_generation(Generate& job, const std::stop_token& cancel) {
    model_.check_output_kind(OutputKind::logits);
    if (!engine_->has_free_sequence()) return false;
    const JobId id = job.id;
    Request request{
        .prompt = std::move(job.prompt),
        .sampling = job.sampling,
        .max_tokens = job.max_tokens,
        .stop_strings = std::move(job.stop_strings),
        .constraints = std::move(job.constraints),
        .cancel = cancel,
        .on_text = [this,
                    id](auto text) { send_buffer_ += encode_message(Text{id, std::string(text)}); },
        .on_end = [this, id](const Ending& ending) { finish_job({id, ending}); },
    };
    if (const std::optional<size_t> count = job.top_logprob_count) {
      request.on_token = [this, id, count](Token token, std::span<const float> logits) {
        send_buffer_ += encode_message(Text{id, "", compute_logprobs(token, logits, *count)});
      };
    }
    engine_->start(std::move(request));
    is_generating_ = true;
    return true;
  }

  // Embeds the next few texts of `job`, so that generation and cancellation can run in between.
  // Returns true when the job is finished.
  bool embed_next_batch(const Embed& job) {
    if (engine_ && !engine_->has_free_sequence()) return false;
    if (partial_embedding_result_.id != job.id) partial_embedding_result_ = {job.id};
    std::vector<Embedding>& done = partial_embedding_result_.embeddings;
    const auto rest = std::span(job.texts).subspan(done.size());
    const size_t count = std::min<size_t>(rest.size(), model_.get_limits().sequence_count);
    const auto texts = rest.first(count);
    std::ranges::move(
        engine_ ? embed(model_, texts, engine_->get_idle_sequences()) : embed(model_, texts),
        std::back_inserter(done));
    if (count < rest.size()) return false;
    finish_job(std::exchange(partial_embedding_result_, {}));
    return true;
  }

  void finish_job(Finished finished) {
    const std::optional<Error>& error = finished.ending.error;
    if (error && error->code() == ErrorCode::device_lost) device_lost_error_ = error;
    queue_.remove_cancel_source(finished.id);
    const bool is_cancelled = finished.ending.reason == FinishReason::cancelled;
    (is_cancelled ? send_buffer_ : unverified_results_) += encode_message(std::move(finished));
  }

  // Text is sent while the weights are being hashed, but no job finishes until they are verified.
  // The hashing starts with the first output, so that it does not delay the first token.
  void release_verified_results() {
    if (send_buffer_.empty() && unverified_results_.empty()) return;
    if (verification_.poll()) send_buffer_ += std::exchange(unverified_results_, "");
  }

  const Socket& socket_;
  RequestQueue& queue_;
  Model& model_;
  WeightsVerification& verification_;
  std::deque<RequestQueue::QueuedRequest> waiting_;
  Finished partial_embedding_result_;
  std::string send_buffer_;         // The messages of one step are sent together.
  std::string unverified_results_;  // Finished messages.
  std::optional<Error> device_lost_error_;
  bool is_generating_ = false;
  std::optional<Engine> engine_;  // Declared last, because its destructor invokes callbacks.
};

// Returns the options for `spec`, with fewer sequences or a shorter context if it exceeds `budget`.
ModelOptions choose_model_options(const ModelFile& file, const Rig& rig, const LoadSpec& spec,
                                  const HostBudget& budget, int64_t logit_row_count) {
  const auto fit_within = [&](uint64_t max_host_bytes) {
    ModelOptions options{.context_length = spec.context_length,
                         .sequence_count = spec.sequence_count,
                         .logit_row_count = logit_row_count,
                         .cache_type = spec.cache_type,
                         .gpu_layer_count = spec.gpu_layers,
                         .lazy_packing = true};
    options.host_memory_limit = max_host_bytes;
    return fit_options_to_memory(file, rig.devices(), options);
  };
  ModelOptions options = fit_within(budget.max_bytes);
  if (options.sequence_count == spec.sequence_count || budget.free_bytes == budget.max_bytes)
    return options;
  // Sequences are given up anyway, so give up more if that avoids an eviction. Otherwise this model
  // would fill the budget, and alternate with any other.
  try {
    ModelOptions smaller = fit_within(budget.free_bytes);
    return smaller.context_length == options.context_length ? smaller : options;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    return options;
  }
}

Footprint estimate_footprint(const ModelFile& file, const Rig& rig, const ModelOptions& options) {
  const MemoryPlan plan = plan_memory(file, rig.devices(), options);
  Footprint footprint{.host_bytes = plan.requirements.front().get_total_bytes(),
                      .needs_more_gpu_memory = !plan.is_offload_complete};
  for (const MemoryRequirement& need : std::span(plan.requirements).subspan(1)) {
    footprint.gpu_bytes += need.get_total_bytes();
  }
  return footprint;
}

// Runs `work`, and logs an error from it: the model is served without the draft model then.
void try_draft_step(const LoadSpec& spec, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::device_lost) throw;
    log(LogLevel::warning, "'{}' runs without the draft model: {}", spec.name, error.what());
  }
}

// Adds the memory of `draft` to `footprint`. Throws if it cannot draft for `target`, or exceeds
// `budget`.
void add_draft_footprint(const ModelFile& draft, const ModelFile& target, const Rig& rig,
                         const ModelOptions& target_options, const HostBudget& budget,
                         Footprint& footprint) {
  check_draft_compatibility(draft, target);
  ModelOptions options = make_draft_options(draft, target_options);
  options.host_memory_limit = budget.max_bytes - std::min(budget.max_bytes, footprint.host_bytes);
  const Footprint own = estimate_footprint(draft, rig, options);
  footprint.host_bytes += own.host_bytes;
  footprint.gpu_bytes += own.gpu_bytes;
}

void load_and_serve(const Socket& socket, std::optional<RequestQueue>& queue,
                    const ModelStore& store, const Rig& rig, const RunnerSpeculation& speculation,
                    WeightsVerification& verification) {
  std::optional<Message> request = receive_message(socket);
  if (!request) return;
  const LoadSpec spec = std::get<EstimateMemory>(*request).spec;
  const StoredModel stored = store.get_model(spec.name);
  if (stored.weights_path != spec.weights_path) {
    fail(ErrorCode::cancelled,
         "model '{}' was replaced while the request was queued; send it again", spec.name);
  }
  ModelFile file = store.open_weights(stored, &verification);
  if (needs_pre_tokenizer(file)) set_pre_tokenizer(file, spec.pre_tokenizer);
  ModelOptions options;
  std::optional<ModelFile> draft_file;
  for (; request && std::holds_alternative<EstimateMemory>(*request);
       request = receive_message(socket)) {
    const HostBudget& budget = std::get<EstimateMemory>(*request).budget;
    options = choose_model_options(file, rig, spec, budget, speculation.logit_row_count);
    Footprint footprint = estimate_footprint(file, rig, options);
    draft_file.reset();
    try_draft_step(spec, [&] {
      if (!speculation.open_draft_file || read_model_config(file).is_encoder) return;
      std::optional<ModelFile> draft = speculation.open_draft_file();
      if (draft) add_draft_footprint(*draft, file, rig, options, budget, footprint);
      draft_file = std::move(draft);
    });
    socket.send(encode_message(footprint), kNever);
  }
  if (!request) return;
  const std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(file);
  Model model(file, rig.devices(), options);
  std::unique_ptr<DraftModel> draft_model;
  if (draft_file) {
    try_draft_step(spec, [&] {
      draft_model = std::make_unique<DraftModel>(*draft_file, file, rig.devices(), options);
    });
  }
  socket.send(
      encode_message(Ready{model.get_limits().context_length, model.get_limits().sequence_count}),
      kNever);
  JobLoop(socket, queue.emplace(socket), model, *tokenizer, draft_model.get(), verification).run();
}

}  // namespace

void run_runner(const Socket& socket, const ModelStore& store, const std::function<Rig()>& open_rig,
                const RunnerSpeculation& speculation) {
  // Its destructor closes the socket, so it must outlive the Fatal message.
  std::optional<RequestQueue> queue;
  try {
    WeightsVerification verification;
    translate_bad_alloc([&] {
      verification.explain_invalid_model(
          [&] { load_and_serve(socket, queue, store, open_rig(), speculation, verification); });
    });
  } catch (const Error& error) {
    socket.send(encode_message(Fatal{error}), kNever);
  }
}

}  // namespace temper::server
