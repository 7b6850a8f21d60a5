// A replacement `operator new` that can fail a selected allocation and count live allocations. It
// is linked into every program that uses the harness, and allocates with malloc so that sanitizers
// see it.
#pragma once

#include <cstdint>
#include <optional>

namespace temper::fuzz {

// False under ThreadSanitizer, whose own `operator new` cannot be replaced.
bool is_operator_new_replaced();

// Returns allocations minus frees on all threads, counted from the first call of this function.
int64_t get_live_host_allocation_count();

// Fails the allocation with index `allocation_index` among those that run_armed() makes on its
// thread.
class HostAllocationFault {
 public:
  explicit HostAllocationFault(std::optional<uint64_t> allocation_index)
      : allocation_index_(allocation_index) {}

  template <class Work>
  decltype(auto) run_armed(Work&& work) {
    const Scope scope(*this);
    return work();
  }

  bool has_fired() const { return allocation_index_ && allocation_count_ > *allocation_index_; }

  // Counts one allocation and returns whether it must fail. Called by `operator new`.
  bool should_fail_next() { return allocation_count_++ == allocation_index_; }

 private:
  struct Scope {
    explicit Scope(HostAllocationFault& fault);
    ~Scope();
  };

  std::optional<uint64_t> allocation_index_;
  uint64_t allocation_count_ = 0;
};

}  // namespace temper::fuzz
