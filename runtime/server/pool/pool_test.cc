#include "runtime/server/pool/pool.h"

#include <future>

#include "runtime/base/error_testing.h"
#include "runtime/base/random.h"

namespace temper::server {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

void wait_until(const std::function<bool()>& condition) {
  for (const Stopwatch stopwatch; !condition();) {
    ASSERT_LT(stopwatch.get_elapsed().count(), 60);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

// The resources that all fake runners use together.
struct ResourceUsage {
  std::atomic<int64_t> process_count = 0;
  std::atomic<int64_t> host_bytes = 0;
  std::atomic<int64_t> gpu_model_count = 0;  // The GPU has capacity for one model.
  std::atomic<bool> was_limit_exceeded = false;
};

constexpr int64_t kHostMemory = 10'000;

// A fake runner that uses one byte for each token of context. The model's name, or a job's first
// stop string, selects its behavior.
class FakeRunner final : public RunnerProcess {
 public:
  explicit FakeRunner(ResourceUsage& usage) : usage_(usage) { ++usage.process_count; }
  ~FakeRunner() override { --usage_.process_count; }

  const Socket& get_socket() const override { return sockets_.first; }
  std::string terminate() override {
    sockets_.second.shut_down();
    thread_ = {};
    return "a fake exit";
  }

 private:
  void send_message(Message message) const {
    sockets_.second.send(encode_message(std::move(message)), kNever);
  }

  void run_message_loop() {
    while (const std::optional<Message> message = receive_message(sockets_.second)) {
      std::visit([&](const auto& request_message) { handle_message(request_message); }, *message);
    }
    if (!is_loaded_) return;
    usage_.host_bytes -= spec_.context_length;
    usage_.gpu_model_count -= uses_gpu() ? 1 : 0;
  }

  bool uses_gpu() const { return spec_.name.starts_with("gpu"); }

  void handle_message(const EstimateMemory& estimate) {
    spec_ = estimate.spec;
    const bool spills = uses_gpu() && usage_.gpu_model_count > 0;
    send_message(Footprint{static_cast<uint64_t>(spec_.context_length),
                           uses_gpu() && !spills ? 1U : 0U, spills});
  }
  void handle_message(const Load& /*load*/) {
    is_loaded_ = true;
    usage_.host_bytes += spec_.context_length;
    if (usage_.host_bytes > kHostMemory) usage_.was_limit_exceeded = true;
    if (uses_gpu() && ++usage_.gpu_model_count > 1) usage_.was_limit_exceeded = true;
    if (spec_.name == "corrupted")
      return send_message(Fatal{Error(ErrorCode::invalid_model, "a flipped bit")});
    if (spec_.name != "slow")
      send_message(Ready{spec_.name == "short" ? 10 : spec_.context_length, spec_.sequence_count});
  }
  void handle_message(const Generate& job) const {
    const std::string& behavior = job.stop_strings.front();
    send_message(Text{job.id, "a"});
    if (behavior == "finish") send_message(Finished{job.id});
    if (behavior == "crash") sockets_.second.shut_down();
    if (behavior == "lose the device")
      send_message(Fatal{Error(ErrorCode::device_lost, "the device was lost")});
  }
  void handle_message(const Cancel& job) const {
    send_message(Finished{job.id, {.reason = FinishReason::cancelled}});
  }
  template <class Other>
  void handle_message(const Other& /*order*/) const {
    ADD_FAILURE() << "unexpected message type";
  }

  ResourceUsage& usage_;
  std::pair<Socket, Socket> sockets_ = Socket::make_connected_pair();
  LoadSpec spec_;
  bool is_loaded_ = false;
  std::jthread thread_{[this] { run_message_loop(); }};
};

RunnerRequest make_request(const std::string& name, int64_t context = 100, int64_t sequences = 1) {
  return {.model = {.name = name},
          .spec = {.name = name,
                   .weights_path = name,
                   .context_length = context,
                   .sequence_count = sequences}};
}

void run_job(const Pool::Lease& lease, const std::string& behavior,
             const std::stop_token& cancel = {}) {
  lease.get_runner().generate({.stop_strings = {behavior}}, cancel, [](const Text&) {});
}

class PoolTest : public testing::Test {
 protected:
  void SetUp() override { reset_pool({}); }
  void TearDown() override {
    pool_.reset();
    EXPECT_EQ(usage_.process_count, 0);
    EXPECT_FALSE(usage_.was_limit_exceeded);
  }

  void reset_pool(PoolOptions options) {
    options.start_runner = [this] { return std::make_unique<FakeRunner>(usage_); };
    options.host_memory = kHostMemory;
    pool_.emplace(std::move(options));
  }

  void run_request(const RunnerRequest& runner_request) {
    run_job(pool_->acquire(runner_request, {}), "finish");
  }

  // Returns after the request is queued. When it gets a runner, it records `label`.
  std::future<void> enqueue(const RunnerRequest& runner_request, const std::string& label,
                            const std::stop_token& cancel = {}) {
    const uint64_t waiting = pool_->get_status().waiting_count;
    auto request = std::async(std::launch::async, [this, runner_request, label, cancel] {
      const Pool::Lease lease = pool_->acquire(runner_request, cancel);
      const std::scoped_lock lock(mutex_);
      served_labels_.push_back(label);
    });
    wait_until([&] { return pool_->get_status().waiting_count > waiting; });
    return request;
  }

  std::vector<std::string> get_loaded_names() const {
    std::vector<std::string> names;
    for (const RunnerStatus& runner : pool_->get_status().loaded)
      names.push_back(runner.model.name);
    return names;
  }

  ResourceUsage usage_;
  std::optional<Pool> pool_;
  std::mutex mutex_;
  std::vector<std::string> served_labels_;
};

RunnerRequest make_priority_request(int64_t priority) {
  RunnerRequest urgent = make_request("a");
  urgent.priority = priority;
  return urgent;
}

TEST_F(PoolTest, ServesByPriorityAndThenByArrival) {
  reset_pool({.priority_step = Seconds(1000)});
  {
    std::vector<std::future<void>> requests;
    const Pool::Lease busy = pool_->acquire(make_request("a"), {});
    for (const int priority : {-1, 0, 1, 0}) {
      requests.push_back(enqueue(make_priority_request(priority), std::to_string(requests.size())));
    }
  }
  EXPECT_THAT(served_labels_, ElementsAre("2", "1", "3", "0"));
}

TEST_F(PoolTest, WaitTimeOffsetsPriority) {
  reset_pool({.priority_step = Seconds(0.001)});
  {
    std::vector<std::future<void>> requests;
    const Pool::Lease busy = pool_->acquire(make_request("a"), {});
    requests.push_back(enqueue(make_priority_request(-10), "old"));
    std::this_thread::sleep_for(std::chrono::milliseconds(25));
    requests.push_back(enqueue(make_priority_request(10), "urgent"));
  }
  EXPECT_THAT(served_labels_, ElementsAre("old", "urgent"));
}

TEST_F(PoolTest, FullQueueRejectsOnlyRequestsThatWouldWait) {
  reset_pool({.max_waiting = 1});
  run_request(make_request("b"));
  std::future<void> request;
  const Pool::Lease busy = pool_->acquire(make_request("a"), {});
  request = enqueue(make_request("a"), "");
  EXPECT_THAT([&] { run_request(make_request("a")); }, testing::Throws<QueueFullError>());
  run_request(make_request("b"));
}

TEST_F(PoolTest, ACancelledRequestLeavesTheQueue) {
  const Pool::Lease busy = pool_->acquire(make_request("a"), {});
  const std::stop_source cancel;
  std::future<void> request = enqueue(make_request("a"), "", cancel.get_token());
  cancel.request_stop();
  EXPECT_THAT([&] { request.get(); }, testing::Throws<Error>());
  EXPECT_EQ(pool_->get_status().waiting_count, 0);
  EXPECT_EQ(pool_->get_status().running_count, 1);
}

TEST_F(PoolTest, LoadStopsWhenItsLastRequestIsCancelled) {
  const std::stop_source first;
  const std::stop_source second;
  const std::future<void> one = enqueue(make_request("slow"), "", first.get_token());
  const std::future<void> other = enqueue(make_request("slow"), "", second.get_token());
  wait_until([&] { return usage_.host_bytes > 0; });
  first.request_stop();
  one.wait();
  EXPECT_GT(usage_.host_bytes, 0);
  second.request_stop();
  other.wait();
  wait_until([&] { return usage_.process_count == 0; });
  EXPECT_EQ(pool_->get_status().failure_count, 0);
}

TEST_F(PoolTest, CancellingReachesTheRunner) {
  const std::stop_source cancel;
  const Pool::Lease lease = pool_->acquire(make_request("a"), {});
  const auto leave = [&](const Text&) { cancel.request_stop(); };
  EXPECT_THAT(
      [&] { lease.get_runner().generate({.stop_strings = {"go on"}}, cancel.get_token(), leave); },
      FailsWith(ErrorCode::cancelled, "cancelled"));
}

TEST_F(PoolTest, EvictsMinimallyInLruOrder) {
  for (const char* name : {"a", "b", "c", "a"}) run_request(make_request(name, 3000));
  run_request(make_request("d", 1000));
  EXPECT_EQ(pool_->get_status().eviction_count, 0);
  run_request(make_request("e", 3000));
  EXPECT_THAT(get_loaded_names(), UnorderedElementsAre("a", "c", "d", "e"));
}

TEST_F(PoolTest, EvictsOnlyGpuModelsForGpuMemory) {
  for (const char* name : {"host", "gpu 1", "gpu 2"}) run_request(make_request(name));
  EXPECT_THAT(get_loaded_names(), UnorderedElementsAre("host", "gpu 2"));
}

TEST_F(PoolTest, AModelThatCanNeverFitEvictsNothing) {
  run_request(make_request("a"));
  EXPECT_THAT([&] { run_request(make_request("b", kHostMemory + 1)); },
              FailsWith(ErrorCode::out_of_memory, "models may use"));
  EXPECT_THAT(get_loaded_names(), ElementsAre("a"));
}

// The victim has a free sequence, so without draining it could accept new requests indefinitely.
TEST_F(PoolTest, VictimAcceptsNoNewRequests) {
  for (const RunnerRequest& competing_request :
       {make_request("b", 7000), make_request("a", 8000)}) {
    reset_pool({});
    served_labels_.clear();
    {
      std::vector<std::future<void>> requests;
      RunnerRequest forever = make_request("a", 4000, 2);
      forever.keep_alive = Seconds(INFINITY);
      const Pool::Lease busy = pool_->acquire(forever, {});
      requests.push_back(enqueue(competing_request, "rival"));
      wait_until([&] { return pool_->get_status().eviction_count == 1; });
      requests.push_back(enqueue(forever, "late"));
    }
    EXPECT_THAT(served_labels_, ElementsAre("rival", "late"));
  }
}

TEST_F(PoolTest, VictimServesEarlierRequests) {
  {
    std::vector<std::future<void>> requests;
    const Pool::Lease busy = pool_->acquire(make_request("a", 6000), {});
    requests.push_back(enqueue(make_request("a", 6000), "early"));
    requests.push_back(enqueue(make_request("b", 6000), "rival"));
    wait_until([&] { return pool_->get_status().eviction_count == 1; });
  }
  EXPECT_THAT(served_labels_, ElementsAre("early", "rival"));
  EXPECT_EQ(pool_->get_status().load_count, 2);
}

TEST_F(PoolTest, ReloadsOnlyForALongerContextThatTheModelHas) {
  for (const int context : {200, 100, 200}) run_request(make_request("a", context));
  for (const int context : {100, 200}) run_request(make_request("short", context));
  EXPECT_EQ(pool_->get_status().load_count, 2);
  run_request(make_request("a", 300));
  EXPECT_EQ(pool_->get_status().load_count, 3);
  EXPECT_THAT(get_loaded_names(), ElementsAre("short", "a"));
}

TEST_F(PoolTest, KeepAliveCountsFromTheEndOfTheLastRequest) {
  RunnerRequest short_lived = make_request("a");
  short_lived.keep_alive = Seconds(0.05);
  Clock::time_point request_end;
  {
    const Pool::Lease lease = pool_->acquire(short_lived, {});
    std::this_thread::sleep_for(2 * short_lived.keep_alive);
    run_job(lease, "finish");
    request_end = Clock::now();
  }
  wait_until([&] { return usage_.process_count == 0; });
  EXPECT_GE(Clock::now() - request_end, short_lived.keep_alive);
}

TEST_F(PoolTest, EvictsWhenOtherProcessesUseTheMemory) {
  // Other processes leave 5000 of the pool's 10000 bytes.
  reset_pool({.get_available_memory = [this] { return 5000 - usage_.host_bytes; }});
  for (const char* name : {"a", "b"}) run_request(make_request(name, 3000));
  EXPECT_THAT(get_loaded_names(), ElementsAre("b"));
  EXPECT_THAT([&] { run_request(make_request("c", 5001)); },
              FailsWith(ErrorCode::out_of_memory, "models may use"));
  EXPECT_THAT(get_loaded_names(), ElementsAre("b"));
}

TEST_F(PoolTest, UnloadLetsRunningRequestsFinish) {
  {
    const Pool::Lease lease = pool_->acquire(make_request("a"), {});
    pool_->unload("a");
    run_job(lease, "finish");
  }
  EXPECT_THAT(get_loaded_names(), IsEmpty());
}

TEST_F(PoolTest, LoadErrorIsReportedToItsRequest) {
  EXPECT_THAT([&] { run_request(make_request("corrupted")); },
              FailsWith(ErrorCode::invalid_model, "flipped bit"));
  run_request(make_request("a"));
}

TEST_F(PoolTest, RequestAfterCrashGetsNewRunner) {
  const auto make_failing_request = [&](const std::string& behavior) {
    return [this, behavior] { run_job(pool_->acquire(make_request("a"), {}), behavior); };
  };
  EXPECT_THAT(make_failing_request("crash"),
              FailsWith(ErrorCode::internal, "ended with a fake exit"));
  run_request(make_request("a"));
  EXPECT_THAT(make_failing_request("lose the device"),
              FailsWith(ErrorCode::device_lost, "the device was lost"));
  run_request(make_request("a"));
  EXPECT_EQ(pool_->get_status().failure_count, 2);
}

TEST_F(PoolTest, UnresponsiveRunnerTimesOut) {
  reset_pool({.runner_timeout = Seconds(0.5)});
  EXPECT_THAT([&] { run_request(make_request("slow")); },
              FailsWith(ErrorCode::internal, "did not answer"));
  EXPECT_THAT([&] { run_job(pool_->acquire(make_request("a"), {}), "go on"); },
              FailsWith(ErrorCode::internal, "finished no step"));
}

TEST_F(PoolTest, StalledQueueIsReported) {
  reset_pool({.runner_timeout = Seconds(0.5)});
  {
    std::future<void> request;
    const Pool::Lease busy = pool_->acquire(make_request("a"), {});
    request = enqueue(make_request("a"), "");
    wait_until([&] { return pool_->get_status().is_stalled; });
  }
  EXPECT_FALSE(pool_->get_status().is_stalled);
}

TEST_F(PoolTest, RandomLoadCancelCrashAndUnloadLeakNothing) {
  const auto client = [&](uint64_t seed) {
    Random random(seed);
    for (int round = 0; round < 100; ++round) {
      RunnerRequest runner_request =
          make_request(std::to_string(random.next_below(3)), 1000 << random.next_below(4), 2);
      runner_request.keep_alive = Seconds(0.001 * static_cast<double>(random.next_below(3)));
      const std::stop_source cancel;
      const auto request = std::async(std::launch::async, [&,
                                                           crashes = random.next_below(10) == 0] {
        run_job(pool_->acquire(runner_request, cancel.get_token()), crashes ? "crash" : "finish");
      });
      request.wait_for(std::chrono::microseconds(random.next_below(1000)));
      if (random.next_below(2) == 0) cancel.request_stop();
      if (random.next_below(4) == 0) pool_->unload(runner_request.spec.weights_path);
    }
  };
  {
    std::vector<std::jthread> clients(8);
    for (size_t seed = 0; seed < clients.size(); ++seed) clients[seed] = std::jthread(client, seed);
  }
  wait_until([&] { return usage_.process_count == 0; });
  const PoolStatus status = pool_->get_status();
  EXPECT_GT(status.eviction_count, 0);
  EXPECT_EQ(status.waiting_count + status.running_count + status.process_count, 0);
}

}  // namespace
}  // namespace temper::server
