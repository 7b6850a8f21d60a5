// A test case: generators produce it, targets run it, the reducer minimizes it and bug reports
// include it. It replays identically on any machine. docs/cases.md describes the file format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fuzz/case/model_case.h"
#include "fuzz/case/text_case.h"
#include "runtime/base/error.h"
#include "runtime/cpu/instruction_set.h"
#include "runtime/gpu/capability.h"
#include "runtime/gpu/faults.h"
#include "runtime/graph/limits.h"
#include "runtime/graph/named_graph.h"
#include "runtime/rig/rig_spec.h"

namespace temper::fuzz {

// The distribution from which a leaf's values are drawn, given the seed.
enum class Fill : uint8_t {
  normal,
  integers,       // -3 to 3.
  signs,          // +-1.
  probe,          // +-1 with one 4097 in each row: exact in f32, and not in TF32.
  probe_columns,  // The same for a dot's second input: one in each column.
  wide,           // Magnitudes spread evenly over the type's exponents.
  special,        // Normal values mixed with zeros, subnormals, extremes, infinities and NaN.
  zeros,
  positive,  // From 1/16 to 16, for a logarithm, a root or a divisor.
  // Values that real models produce. None is a NaN or a subnormal.
  large,          // Normal values times 32 to 128: scores that overflow exp() unless shifted.
  offset,         // Normal values around a mean of magnitude 16 to 4096.
  outliers,       // Normal values, with up to two columns of magnitude 32 to 1024.
  ties,           // Three distinct values, each halfway between two f16 or two bf16 values.
  masked,         // Normal values under an attention mask of -infinity. No row is fully masked.
  masked_finite,  // The same with a large negative number.
};
inline constexpr Fill kLastFill = Fill::masked_finite;

// The result of planning and running a graph: "ok", or an error code.
struct Outcome {
  std::optional<ErrorCode> error;

  bool is_ok() const { return !error; }
  bool operator==(const Outcome&) const = default;
};

std::string_view get_name(Fill fill);
std::string_view get_name(Outcome outcome);
// Parses "ok" or the name of an error code. Returns nullopt for any other `name`.
std::optional<Outcome> parse_outcome(std::string_view name);

// Constraints on the device, kernel and precision that compute a node, so that a case cannot pass
// through a fallback path.
struct NodeExpectation {
  enum class DeviceKind : uint8_t { cpu, gpu };

  std::optional<DeviceKind> device_kind;
  std::optional<std::string> kernel;  // A substring of the kernel's name.
  std::optional<Precision> precision;

  bool operator==(const NodeExpectation&) const = default;
};

std::string_view get_name(NodeExpectation::DeviceKind device_kind);

struct CaseNode : NamedNode {
  Fill fill = Fill::normal;
  std::optional<std::vector<double>> values;   // Flat and row-major; they replace the fill.
  std::optional<std::vector<std::byte>> data;  // The bytes of a leaf; they replace the fill.
  bool output = false;  // Marks the node as a graph output even if it has consumers.
  NodeExpectation expect;

  bool operator==(const CaseNode&) const = default;
};

struct CaseGraph {
  std::vector<CaseNode> nodes;
  uint64_t seed = 0;
  // The permitted outcomes. The error of an injected fault that fired is also permitted.
  std::vector<Outcome> expect = {Outcome{}};
  // The id of a node that the error's message must name.
  std::optional<std::string> expected_error_node;
  // The normal run is repeated for this long, and must give the same outputs each time.
  uint64_t rerun_milliseconds = 0;
  bool is_plan_only = false;  // The plan is checked, and not run.

  // Returns the node count with `repeat` expanded, saturated at UINT64_MAX.
  uint64_t get_node_count() const;
  bool is_permitted(Outcome outcome) const;
  void permit_outcome(Outcome outcome);

  bool operator==(const CaseGraph&) const = default;
};

// The faults that a case injects. Each fires once. Calls are numbered from 0 across all its graphs.
struct Faults : gpu::Faults {
  // Index of the `operator new` call to fail, counted over the runtime's calls on the calling
  // thread.
  std::optional<uint64_t> fail_host_allocation;

  bool operator==(const Faults&) const = default;
};

// A fault that fails one call, selected by its index: the case-file key and the field.
struct NumberedFault {
  std::string_view name;
  std::optional<uint64_t> Faults::* call_index;
};
inline constexpr NumberedFault kNumberedFaults[] = {
    {"host_allocation", &Faults::fail_host_allocation},
    {"device_allocation", &Faults::fail_allocation},
    {"launch", &Faults::fail_launch},
    {"copy", &Faults::fail_copy},
    {"lost_card", &Faults::lose_device},
};

// About an eighth of a second.
inline constexpr uint64_t kDefaultCheckBudget = uint64_t{1} << 27;

struct Case {
  std::string about;

  RigSpec rig;
  uint64_t thread_count = 1;
  // The fastest instruction set that the CPU may use.
  std::optional<InstructionSet> max_instruction_set;
  // In the normal run, only this many rows of each CPU weight matrix are packed.
  std::optional<uint64_t> packed_row_count;
  // Divides the sizes at which GPUs change kernels, so that small graphs get those of large ones.
  uint64_t threshold_divisor = 1;
  std::optional<uint64_t> stream_order_seed;
  std::optional<gpu::Capability> compiled_capability;
  Faults faults;

  uint64_t reserved_node_count = 0;
  Limits limits;
  std::optional<Precision> f32_default;

  // Never empty. The graphs run in order on one scheduler.
  std::vector<CaseGraph> graphs = {CaseGraph{}};
  // At most one of these three is set. `graphs` then has one entry without nodes, which supplies
  // the seed and the expected outcomes.
  std::optional<ModelCase> model;
  std::optional<SamplerCase> sampler;
  std::optional<TokenizerCase> tokenizer;

  // The reference's work for one node, in estimated nanoseconds. A node that needs more is checked
  // on a sample of its values. 0 is no limit.
  uint64_t check_budget = kDefaultCheckBudget;

  bool has_graphs() const { return !model && !sampler && !tokenizer; }
  uint64_t get_node_count() const;
};

// Command-line settings that replace those of a case.
struct Overrides {
  std::optional<RigSpec> rig;
  std::optional<uint64_t> thread_count;
  std::optional<Precision> f32_default;

  // Replaces the settings of `test_case`. A different device set also clears every NodeExpectation,
  // since those apply only to the case's own devices.
  void apply_to(Case& test_case) const;
};

// Parses TEMPER_F32_DEFAULT independently of the runtime. Throws `invalid_argument`.
std::optional<Precision> read_default_precision();

// Constructors of nodes, for code that builds cases.
CaseNode make_leaf_node(std::string id, Op op, const TensorType& type, Fill fill = Fill::normal);
CaseNode make_op_node(std::string id, Op op, std::vector<std::string> inputs);

}  // namespace temper::fuzz
