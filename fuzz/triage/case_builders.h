// The graphs that provoke each kind of failure. Each function adds nodes to `test_case`, whose GPUs
// must be set.
#pragma once

#include "fuzz/case/case.h"
#include "fuzz/triage/log_facts.h"

namespace temper::fuzz {

// The graphs of exact signatures, which do not depend on the log.
void build_table_overflow(Case& test_case, const LogFacts& facts);
void build_fragmented_arena(Case& test_case, const LogFacts& facts);
void build_many_input_split(Case& test_case, const LogFacts& facts);
void build_all_gpu_chain(Case& test_case, const LogFacts& facts);
void build_tensor_core_dot(Case& test_case, const LogFacts& facts);
void build_batched_ieee_dot(Case& test_case, const LogFacts& facts);
void build_old_architecture_dot(Case& test_case, const LogFacts& facts);

// The graphs of families. They use the op, types and shapes of `facts` where those apply.
void build_misaligned_view(Case& test_case, const LogFacts& facts);
void build_partial_tiles(Case& test_case, const LogFacts& facts);
void build_grid_overflow(Case& test_case, const LogFacts& facts);
void build_wide_tiles(Case& test_case, const LogFacts& facts);
void build_library_product(Case& test_case, const LogFacts& facts);
void build_boundary_indices(Case& test_case, const LogFacts& facts);
void build_allocation_failure(Case& test_case, const LogFacts& facts);

}  // namespace temper::fuzz
