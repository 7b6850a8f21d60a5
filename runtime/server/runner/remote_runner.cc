#include "runtime/server/runner/remote_runner.h"

#include <condition_variable>

namespace temper::server {

struct RemoteRunner::Mailbox {
  std::condition_variable_any changed;
  std::vector<Text> texts;
  std::optional<Finished> finished;
};

void RemoteRunner::send(Message message) {
  const std::string bytes = encode_message(std::move(message));
  const std::scoped_lock lock(send_mutex_);
  if (!process_->get_socket().send(bytes, make_deadline(timeout_))) interrupt();
}

Message RemoteRunner::receive() {
  const Clock::time_point deadline = make_deadline(timeout_);
  std::optional<Message> message = receive_message(process_->get_socket(), deadline);
  if (!message && Clock::now() >= deadline) {
    fail(ErrorCode::internal, "the model's runner did not answer for {} s", timeout_.count());
  }
  if (!message)
    fail(ErrorCode::internal, "the model's runner ended with {}", process_->terminate());
  if (const auto* fatal = std::get_if<Fatal>(&*message)) throw Error(fatal->error.value());
  return *std::move(message);
}

Footprint RemoteRunner::estimate_memory(const LoadSpec& spec, const HostBudget& budget) {
  send(EstimateMemory{spec, budget});
  return std::get<Footprint>(receive());
}

Ready RemoteRunner::load() {
  send(Load{});
  return std::get<Ready>(receive());
}

bool RemoteRunner::is_step_timeout_exceeded() {
  const std::scoped_lock lock(mutex_);
  return !jobs_.empty() && since_last_message_.get_elapsed() > timeout_;
}

void RemoteRunner::relay_messages() {
  while (true) {
    if (process_->get_socket().wait_for_input(make_deadline(timeout_ / 4))) {
      deliver_message(receive());
    } else if (is_step_timeout_exceeded()) {
      fail(ErrorCode::internal, "the model's runner finished no step in {} s", timeout_.count());
    }
  }
}

void RemoteRunner::deliver_message(Message message) {
  const std::scoped_lock lock(mutex_);
  since_last_message_ = {};
  auto* text = std::get_if<Text>(&message);
  auto* finished = std::get_if<Finished>(&message);
  if (text == nullptr && finished == nullptr) return;
  const auto job = jobs_.find(text != nullptr ? text->id : finished->id);
  if (job == jobs_.end()) return;
  Mailbox& mailbox = *job->second;
  mailbox.changed.notify_one();
  if (text != nullptr) {
    mailbox.texts.push_back(std::move(*text));
  } else {
    mailbox.finished = std::move(*finished);
    if (auto& error = mailbox.finished->ending.error) error = deep_copy_error(*error);
    jobs_.erase(job);
  }
}

void RemoteRunner::close(const Error& cause) {
  process_->terminate();
  const std::scoped_lock lock(mutex_);
  close_cause_ = deep_copy_error(cause);
  for (const auto& [id, mailbox] : std::exchange(jobs_, {})) {
    mailbox->finished = {id, {.reason = FinishReason::failed, .error = deep_copy_error(cause)}};
    mailbox->changed.notify_one();
  }
}

Finished RemoteRunner::run_job(JobId id, Message job, const std::stop_token& cancel,
                               const TextSink& on_text) {
  const auto mailbox = std::make_shared<Mailbox>();
  std::unique_lock lock(mutex_);
  if (close_cause_) throw deep_copy_error(*close_cause_);
  if (jobs_.empty()) since_last_message_ = {};
  jobs_[id] = mailbox;
  lock.unlock();
  send(std::move(job));

  std::optional<Finished> finished;
  for (std::stop_token watched = cancel; !finished;) {
    lock.lock();
    mailbox->changed.wait(lock, watched,
                          [&] { return mailbox->finished || !mailbox->texts.empty(); });
    const std::vector<Text> texts = std::exchange(mailbox->texts, {});
    finished.swap(mailbox->finished);
    lock.unlock();
    if (watched.stop_requested()) {
      send(Cancel{id});
      watched = {};
    }
    for (const Text& text : texts) on_text(text);
  }
  const Ending& ending = finished->ending;
  if (ending.error) throw Error(*ending.error);
  if (ending.reason == FinishReason::cancelled)
    fail(ErrorCode::cancelled, "the request was cancelled");
  return *std::move(finished);
}

Ending RemoteRunner::generate(Generate job, const std::stop_token& cancel,
                              const TextSink& on_text) {
  const JobId id = job.id = ++last_id_;
  return run_job(id, std::move(job), cancel, on_text).ending;
}

std::vector<Embedding> RemoteRunner::embed(Embed job, const std::stop_token& cancel) {
  const JobId id = job.id = ++last_id_;
  return run_job(id, std::move(job), cancel, {}).embeddings;
}

}  // namespace temper::server
