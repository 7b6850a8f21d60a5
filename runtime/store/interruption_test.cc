// Store operations in child processes: killed, on a full disk, and concurrent.
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "runtime/store/pull.h"
#include "runtime/store/store_testing.h"

namespace temper {
namespace {

enum ChildStatus : int { succeeded, disk_was_full, other_error };

pid_t start_child(const std::function<void()>& job) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    job();
    _exit(succeeded);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::limit_exceeded) _exit(disk_was_full);
    fmt::print(stderr, "{}\n", error.what());
    _exit(other_error);
  }
}

int wait_for_child(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

TEST(SharedStore, StaysConsistentUnderConcurrentCreateCopyAndRemove) {
  const TestStore store;
  const std::array weights = {store.write_weights(1), store.write_weights(2)};
  store.create("shared", {.path = weights[0]});
  std::vector<pid_t> children(3);
  for (size_t index = 0; index < children.size(); ++index) {
    children[index] = start_child([&] {
      const std::string own_name = fmt::format("own:{}", index);
      for (size_t round = 0; round < 20; ++round) {
        store.open_weights(store.create(
            own_name, {.path = weights[(round + index) % 2], .settings = {.system = own_name}}));
        store.copy_model(own_name, "shared");
        store.get_model("shared");
        store.open_weights(store.get_model(own_name));
        store.remove_model(own_name);
      }
    });
  }
  for (const pid_t child : children) EXPECT_EQ(wait_for_child(child), 0);
  EXPECT_THAT(store.list_names(), testing::ElementsAre("shared:latest"));
  store.open_weights(store.get_model("shared"));
  store.expect_blobs_match_digests();
}

#ifdef __x86_64__  // The tests below read x86-64 system call registers.

enum class FailureMode { killed, disk_full };

bool is_write(const user_regs_struct& registers) {
  constexpr auto kWrites =
      std::to_array<uint64_t>({SYS_write, SYS_pwrite64, SYS_ftruncate, SYS_fsync, SYS_fdatasync,
                               SYS_rename, SYS_mkdir, SYS_unlink, SYS_unlinkat, SYS_rmdir});
  return std::ranges::count(kWrites, registers.orig_rax) > 0 ||
         (registers.orig_rax == SYS_openat && (registers.rdx & O_CREAT) != 0);
}

bool needs_disk_space(const user_regs_struct& registers) {
  return registers.orig_rax != SYS_unlink && registers.orig_rax != SYS_unlinkat &&
         registers.orig_rax != SYS_rmdir;
}

// Runs `job` in a traced child, and applies `failure_mode` after `allowed_write_count` system calls
// that modify files. Returns true if the job reached that limit.
bool run_and_interrupt(const std::function<void()>& job, int allowed_write_count,
                       FailureMode failure_mode) {
  const pid_t child = start_child([&] {
    ptrace(PTRACE_TRACEME, 0, nullptr, nullptr);
    raise(SIGSTOP);
    job();
  });
  int status = wait_for_child(child);
  bool should_fail = false;
  for (bool is_entry = true;; is_entry = !is_entry) {
    EXPECT_EQ(ptrace(PTRACE_SYSCALL, child, nullptr, nullptr), 0);
    status = wait_for_child(child);
    if (!WIFSTOPPED(status)) break;
    user_regs_struct registers{};
    ptrace(PTRACE_GETREGS, child, nullptr, &registers);
    if (is_entry) {
      const bool is_past_limit = is_write(registers) && --allowed_write_count < 0;
      if (is_past_limit && failure_mode == FailureMode::killed) {
        kill(child, SIGKILL);
        wait_for_child(child);
        return true;
      }
      should_fail = is_past_limit && needs_disk_space(registers);
      registers.orig_rax = UINT64_MAX;
    } else {
      registers.rax = static_cast<uint64_t>(-ENOSPC);
    }
    if (should_fail) ptrace(PTRACE_SETREGS, child, nullptr, &registers);
  }
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) != other_error) << status;
  return allowed_write_count < 0;
}

class Interruption : public testing::TestWithParam<FailureMode> {
 protected:
  // Interrupts `change`, which replaces the model with the origin's, at each write in turn, and
  // checks the store.
  void interrupt_at_each_write(const std::function<void(const TestStore&)>& change) const {
    std::vector<std::string> outcomes;
    for (bool was_interrupted = true; was_interrupted && !HasFailure();) {
      SCOPED_TRACE(outcomes.size());
      const TestStore store(server_.get_url());
      store.create("model", 1);
      was_interrupted =
          run_and_interrupt([&] { change(store); }, static_cast<int>(outcomes.size()), GetParam());
      const StoredModel model = store.get_model("model");
      store.open_weights(model);
      store.expect_blobs_match_digests();
      EXPECT_THAT(store.list_names(), testing::ElementsAre("model:latest"));
      outcomes.push_back(model.settings.system);

      change(store);
      EXPECT_EQ(store.get_model("model").digest, expected_.digest);
      EXPECT_THAT(store.list_files("work"), testing::IsEmpty());
    }
    EXPECT_EQ(outcomes.front(), "system 1");
    EXPECT_EQ(outcomes.back(), "system 2");
    EXPECT_TRUE(std::ranges::is_sorted(outcomes));
    fmt::print("interrupted at each of {} writes\n", outcomes.size() - 1);
  }

  const TestStore origin_;
  const StoredModel expected_ = origin_.create("model", 2, 4000);
  const LoopbackServer server_{
      [this](const LoopbackRequest& request) { return origin_.handle_registry_request(request); }};
};

TEST_P(Interruption, OfCreateLeavesTheOldModelOrTheNew) {
  interrupt_at_each_write([&](const TestStore& store) {
    store.create("model", {.path = origin_ / "2.gguf", .settings = expected_.settings});
  });
}

TEST_P(Interruption, OfPullLeavesTheOldModelOrTheNew) {
  interrupt_at_each_write(
      [](const TestStore& store) { pull_model(store, "model", {}, ignore_progress); });
}

INSTANTIATE_TEST_SUITE_P(AtEveryWrite, Interruption,
                         testing::Values(FailureMode::killed, FailureMode::disk_full),
                         [](const auto& test) {
                           return test.param == FailureMode::killed ? "killed" : "disk_full";
                         });

#endif

}  // namespace
}  // namespace temper
