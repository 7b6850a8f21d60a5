// The prologue of a Fusion, computed one row at a time while the row is in the L1 cache. It uses
// the routines of the unfused kernels, so the results have the same bits.
#pragma once

#include <span>
#include <vector>

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/scratch.h"
#include "runtime/cpu/simd/routines.h"
#include "runtime/graph/fusion.h"

namespace temper::cpu {

class RowPrologue {
 public:
  // The prologue may be empty.
  RowPrologue(const Fusion& fusion, Processor processor);

  size_t size() const { return steps_.size(); }
  size_t get_workspace_bytes() const { return scratch_.get_size_bytes(); }

  // The output of the prologue's last node must not be null.
  void run(std::span<const Operands> nodes, ThreadPool& pool) const;

 private:
  struct Step {
    FusionRole role;
    size_t value_input;
    float epsilon;
    VectorRoutines::ElementwiseLoop loop;
  };

  void run_part(std::span<const Operands> nodes, int64_t offset, int64_t count,
                float* buffer) const;

  const VectorRoutines& routines_;
  std::vector<Step> steps_;
  int64_t value_count_;
  int64_t part_size_;  // A row if there is a norm.
  ThreadScratch scratch_;
};

}  // namespace temper::cpu
