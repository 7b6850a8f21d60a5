// The result of running one case on one target.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/check/check_id.h"
#include "reference/error_size.h"
#include "runtime/formats/json_writer.h"

namespace temper::fuzz {

using reference::ErrorSize;

// Why a case is `skipped` or `unchecked`.
enum class SkipReason : uint8_t {
  none,
  devices_absent,   // The case's devices are not on this machine.
  unsupported,      // The target's description, or this build, excludes the case.
  target_declined,  // The target answered `unsupported`.
  no_values,        // Unchecked: the target had no value to return.
  vacuous_bounds,   // Unchecked: every bound was vacuous, also on exact inputs.
};
inline constexpr SkipReason kLastSkipReason = SkipReason::vacuous_bounds;

// By the element count of a node's largest input or output: up to 2^6, 2^12, 2^18, or more.
enum class SizeClass : uint8_t { tiny, small, medium, large };
inline constexpr SizeClass kLastSizeClass = SizeClass::large;

std::string_view get_name(SkipReason reason);
std::string_view get_name(SizeClass size_class);
SizeClass get_size_class(int64_t element_count);

// An op for which a non-vacuous value was checked, with the type of its result or of an input.
struct CheckedOp {
  Op op;
  ElementType type;
  SizeClass size_class;

  auto operator<=>(const CheckedOp&) const = default;
};

struct DotUse {
  std::string kernel;
  Precision precision = Precision::ieee;  // The precision that the kernel used.

  bool operator==(const DotUse&) const = default;
};

// One kernel on one kind of device, aggregated over the nodes of a case that passed.
struct KernelUse {
  std::string kernel;
  std::string capability;                 // "8.6", or "cpu".
  Precision precision = Precision::ieee;  // The precision that the kernel used.
  double error_ratio = 0;                 // The maximum, over elements, of error / bound.
  std::string family;                     // Distinguishes kernels that share a name. May be empty.
};

// What the reducer preserves of a failure.
struct Signature {
  Verdict verdict = Verdict::pass;
  Check check = Check::none;
  ErrorSize error_size = ErrorSize::none;  // Of a wrong value.
  // The outcome of the graph that failed, or else the first error. Empty after a crash, hang or
  // skip.
  std::optional<Outcome> outcome;
  std::string op;
  std::string kernel;
  // A crash's top frames, an unexpected error's normalized message, or CheckDefinition::frame.
  std::vector<std::string> frames;

  bool operator==(const Signature&) const = default;
};

// The first wrong element of a node, by row-major index.
struct WrongValue {
  int64_t element_index = 0;
  double actual = 0;
  double expected = 0;
  int64_t wrong_count = 0;  // Of the whole node.
};

struct Result : Signature {
  SkipReason skip_reason = SkipReason::none;
  std::string message;
  std::string node;    // The id of the first wrong node, if there is one.
  std::string device;  // Where that node ran.
  std::string log;     // The worker's stderr.
  std::optional<WrongValue> wrong_value;

  // These are summed over the case's graphs.
  uint64_t node_count = 0;  // After `repeat`, leaves included.
  uint64_t gpu_node_count = 0;
  std::vector<DotUse> dots;
  std::vector<std::string> kernels;  // The distinct kernel names, over all ops.
  std::vector<KernelUse> uses;
  std::vector<CheckedOp> checked_ops;  // Sorted and distinct.
  double plan_seconds = 0;
  uint64_t checked_value_count = 0;
  uint64_t vacuous_value_count = 0;      // Values whose bound was at least their magnitude.
  uint64_t unsampled_value_count = 0;    // Values outside the sample of a large node.
  uint64_t checksummed_value_count = 0;  // Those of them that a checksum covered.
  // For each real GPU, by name: the time spent running plans that launch kernels on it.
  std::vector<std::pair<std::string, double>> gpu_seconds;
  // The ids of the nodes whose bounds were mostly vacuous. Not written to JSON.
  std::vector<std::string> vacuous_nodes;
  // A fault sweep increments the fault's call index until this is 0.
  uint64_t fired_fault_count = 0;
  // Numbered faults of the case whose call index the run never reached.
  uint64_t unfired_fault_count = 0;
  // Nodes that an external target compiled but did not run, so that their values were not checked.
  uint64_t compiled_node_count = 0;

  // Makes this the result of failing `failed_check`: sets the verdict, the frames and the message.
  void set_failure(Check failed_check, std::string failure_message);
  // Sets the verdict that `reason` implies, `skipped` or `unchecked`, and the message.
  void set_inconclusive(SkipReason reason, std::string explanation);
  // Appends `note` to the message.
  void append_note(std::string_view note);
  // Appends `use` to `uses`, or raises the error ratio of the matching entry.
  void record_kernel_use(const KernelUse& use);
  void record_checked_op(const CheckedOp& checked_op);
  void add_gpu_seconds(const std::string& gpu_name, double seconds);

  bool is_inconclusive() const {
    return verdict == Verdict::skipped || verdict == Verdict::unchecked;
  }
  bool is_finding() const { return verdict != Verdict::pass && !is_inconclusive(); }
  const Signature& get_signature() const { return *this; }
};

// Whether `candidate`, from a reduced case, still shows the failure `original`. The signatures must
// be equal, except that a finite error may grow: it never shrinks into a rounding error.
bool is_same_failure(const Signature& original, const Signature& candidate);

// Returns `result` with the keys that docs/fuzzing.md lists.
JsonObjectText to_json(const Result& result);
// The inverse of to_json(). Throws `invalid_argument`.
Result parse_result(std::string_view text);

}  // namespace temper::fuzz
