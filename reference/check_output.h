// Computes each op's expected result, and checks a kernel's output against its error bound. The
// bounds follow from the contract in runtime/graph/op.h, and docs/reference.md derives them.
// Thread-safe.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "reference/error_size.h"
#include "reference/operation.h"

namespace temper::reference {

struct Mismatch {
  Extents index;
  double got = 0;
  double expected = 0;
  double bound = 0;
  // "element [3, 7] is 1.5, expected 1.25 +- 2.4e-07 (first of 12 wrong)". For an error that is not
  // in one value (a wrong type, a block's scale), only this field describes it.
  std::string message;
  int64_t position = 0;  // `index` as a row-major offset.
  // These two describe all the wrong elements.
  int64_t wrong_count = 0;
  ErrorSize size = ErrorSize::large;
};

// How many elements were checked, and how tightly.
struct ComparisonStats {
  int64_t element_count = 0;
  int64_t exact_count = 0;        // Elements for which only one value passes.
  int64_t vacuous_count = 0;      // Elements whose bound is at least their magnitude.
  double worst_ratio = 0;         // The maximum of error / bound over the elements that passed.
  int64_t unsampled_count = 0;    // Elements that were not compared, being outside the sample.
  int64_t checksummed_count = 0;  // Those of them that a checksum covered.

  ComparisonStats& operator+=(const ComparisonStats& other);
};

struct Verdict {
  std::optional<Mismatch> mismatch;  // The first wrong element.
  ComparisonStats stats;

  bool passed() const { return !mismatch; }
};

// Checks `output` against `operation`. The caller checks that the kernel's precision was permitted.
// For a `cache_write`, inputs[0] is the cache before the write. A view is checked as a copy.
Verdict check_output(const Operation& operation, const TensorRef& output);
// The same for exact `inputs`, and a kernel that keeps to runtime/graph/op.h.
Verdict check_output(Op op, const Attributes& attributes, std::span<const TensorRef> inputs,
                     const KernelInfo& kernel, const TensorRef& output);

// Compares the values of two tensors bitwise, except that all NaNs are equal.
std::optional<Mismatch> find_difference(const TensorRef& actual, const TensorRef& expected);

// Returns the op's result, computed in doubles and rounded to its type. For a view (permute, slice,
// reshape) it is a bitwise row-major copy.
Tensor evaluate(Op op, const Attributes& attributes, std::span<const TensorRef> inputs,
                ThreadPool* pool = nullptr);

}  // namespace temper::reference
