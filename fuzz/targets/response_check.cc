#include "fuzz/targets/response_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "fuzz/check/dump.h"
#include "fuzz/check/trace_result.h"
#include "reference/scalars.h"

namespace temper::fuzz {
namespace {

NodeDescription describe_node(const Request& request, size_t node, std::string kernel) {
  const Step& step = request.get_steps()[node];
  return {request.get_node_id(step), step.op, request.describe_step(step), "", std::move(kernel)};
}

// A node that is listed once per GPU passes its last value on to its consumers.
bool is_last_of_node(const RunResponse& response, const NodeOutput& output) {
  return &output == &response.nodes.back() || (&output + 1)->step != output.step;
}

}  // namespace

ResponseChecker::ResponseChecker(const Request& request, const Description& target,
                                 const RigSpec& rig, Result& result)
    : request_(request),
      contract_(target.contract),
      may_use_gpu_(rig.kind != RigKind::cpu && target.supported.has(Feature::gpus)),
      may_omit_data_(may_use_gpu_ && rig.kind == RigKind::simulated),
      result_(result) {
  nodes.reserve(request.get_steps().size());
  for (const Step& step : request.get_steps()) {
    nodes.push_back({step.op, {step.inputs.begin(), step.inputs.end()}});
  }
}

void ResponseChecker::check_complete_run(const RunResponse& response, Run run) {
  NodeChecker checker = make_node_checker();
  const NodeOutput* computed = nullptr;  // The node's last output that has data.
  for (const NodeOutput& output : response.nodes) {
    const KernelInfo kernel = infer_kernel(output);
    const Op op = nodes[output.step].op;
    const bool names_kernel = !output.kernel.empty() && (op != Op::dot || output.precision);
    record_kernel_name(op, output.kernel,
                       output.precision ? std::optional(kernel.precision) : std::nullopt, result_);
    if (output.bytes) {
      computed = &output;
      const reference::ComparisonStats stats =
          check_value(checker, make_entry(output, kernel), run);
      if (is_mostly_vacuous(stats)) {
        record_vacuous_node(request_.get_node_id(request_.get_steps()[output.step]), result_);
      }
      if (names_kernel) {
        result_.record_kernel_use(
            {output.kernel, output.is_on_gpu ? "gpu" : "cpu", kernel.precision, stats.worst_ratio});
      }
      result_.gpu_node_count += output.is_on_gpu ? 1 : 0;
    } else {
      check_omitted_data(output);
    }
    if (!is_last_of_node(response, output)) continue;
    if (computed == nullptr) {
      ++result_.compiled_node_count;
    } else {
      checker.store_entry(make_entry(*std::exchange(computed, nullptr), kernel));
    }
  }
}

bool ResponseChecker::check_fused_run(const RunResponse& response, Run run,
                                      const RunResponse& traced) {
  std::vector<bool> differs;
  for (const NodeOutput& output : response.nodes) {
    if (!output.bytes) check_omitted_data(output);
    differs.push_back(output.bytes && !is_traced_value(output, run, traced));
  }
  if (std::ranges::count(differs, true) == 0) return false;

  NodeChecker checker = make_node_checker();
  for (size_t index = 0; index < differs.size(); ++index) {
    const NodeOutput& output = response.nodes[index];
    if (!output.bytes) continue;
    const KernelInfo kernel = infer_kernel(output);
    const TraceEntry entry = make_entry(output, kernel);
    if (differs[index]) check_value(checker, entry, run);
    if (is_last_of_node(response, output)) checker.store_entry(entry);
  }
  return true;
}

Attributes ResponseChecker::get_attributes(size_t node) const {
  return request_.get_attributes(request_.get_steps()[node]);
}

Precision ResponseChecker::get_precision(size_t node) const {
  return request_.get_precision(request_.get_steps()[node]);
}

LeafValue ResponseChecker::load_leaf(size_t node) const {
  const reference::Tensor& value = request_.get_steps()[node].value;
  return {value.type, {value.bytes}};
}

NodeChecker ResponseChecker::make_node_checker() const {
  return {*this,
          {.contract = contract_,
           .allows_unexposed_nodes = true,
           .may_use_gpu = may_use_gpu_,
           .sample = make_sample_options(request_.get_case())}};
}

// Unless the target names its precision, a matmul may have used the coarsest that is permitted.
KernelInfo ResponseChecker::infer_kernel(const NodeOutput& output) const {
  const TraceNode& node = nodes[output.step];
  const ElementType type = request_.get_steps()[node.inputs.back()].value.type.element;
  const Precision permitted =
      contract_.get_permitted_precision(node.op, type, get_precision(output.step));
  KernelInfo kernel =
      contract_.infer_kernel(node.op, type, output.precision.value_or(permitted), output.is_on_gpu);
  kernel.name = output.kernel;
  // Checked here too, since a node that was only compiled has no trace entry.
  if (const std::optional<NodeViolation> violation =
          find_precision_violation(output.step, kernel.precision, permitted)) {
    throw make_node_failure(*violation, describe_node(request_, output.step, output.kernel));
  }
  return kernel;
}

TraceEntry ResponseChecker::make_entry(const NodeOutput& output, const KernelInfo& kernel) const {
  return {output.step, 0, {request_.get_steps()[output.step].value.type, *output.bytes}, kernel};
}

void ResponseChecker::check_omitted_data(const NodeOutput& output) const {
  if (may_omit_data_) return;
  throw make_node_failure(
      Check::missing_data, describe_node(request_, output.step, output.kernel),
      "its data is null, which only a target with the feature `cards` or `needs_cards` may answer, "
      "and only for simulated GPUs");
}

reference::ComparisonStats ResponseChecker::check_value(NodeChecker& checker,
                                                        const TraceEntry& entry, Run run) {
  const NodeVerdict verdict = checker.check_entry(entry);
  if (!verdict.violation) {
    record_checked_entry(*this, entry, checker.get_inputs(), verdict.stats, result_);
    return verdict.stats;
  }
  const NodeViolation& violation = *verdict.violation;
  const NodeDescription node = describe_node(request_, violation.node, entry.kernel.name);
  if (!violation.mismatch) throw make_node_failure(violation, node);
  const bool is_fused = request_.has_unexposed_step(run);
  Failure failure = is_fused ? make_node_failure(Check::fused_value, node,
                                                 violation.message +
                                                     "; it is within its bound when "
                                                     "every node is exposed")
                             : make_node_failure(violation, node);
  record_wrong_value(*violation.mismatch, failure.result);
  if (!is_fused && violation.mismatch->size == ErrorSize::non_finite) {
    failure.result.frames = {"reference, not finite"};
  }
  throw_wrong_value(std::move(failure), entry.node, run, *violation.mismatch);
}

// Throws if the value differs although the target is `reproducible`.
bool ResponseChecker::is_traced_value(const NodeOutput& output, Run run,
                                      const RunResponse& traced) const {
  const Step& step = request_.get_steps()[output.step];
  std::optional<reference::Mismatch> mismatch;
  for (const NodeOutput& other :
       std::ranges::equal_range(traced.nodes, output.step, {}, &NodeOutput::step)) {
    if (!other.bytes) continue;
    mismatch = reference::find_difference({step.value.type, *output.bytes},
                                          {step.value.type, *other.bytes});
    if (!mismatch) return true;
  }
  if (!mismatch || !contract_.reproducible) return false;
  Failure failure =
      make_normal_run_failure(*mismatch, describe_node(request_, output.step, output.kernel));
  record_wrong_value(*mismatch, failure.result);
  if (step.graph > 0) failure.result.frames = {"plain run of a later graph"};
  throw_wrong_value(std::move(failure), output.step, run, *mismatch);
}

void ResponseChecker::throw_wrong_value(Failure failure, size_t node, Run run,
                                        const reference::Mismatch& mismatch) const {
  const ElementType type = request_.get_steps()[node].value.type.element;
  const bool overflows_to_nan =
      type == ElementType::f8_e4m3 && std::isinf(reference::round_to(type, mismatch.expected));
  // The limits are strings, since JSON has no infinity or NaN.
  const auto format_limit = [&](double side) {
    const double limit =
        mismatch.bound > 0 ? mismatch.expected + side * mismatch.bound : mismatch.expected;
    if (std::isnan(limit) || overflows_to_nan) return std::string("nan");
    return fmt::format("{}", is_any_float(type) ? reference::round_to(type, limit) : limit);
  };
  JsonObjectText check{{"node", node},
                       {"element", mismatch.position},
                       {"lowest", format_limit(-1)},
                       {"highest", format_limit(1)}};
  if (mismatch.got == 0 && mismatch.expected == 0) check.add_member("signed_zero", true);
  throw ValueMismatch(std::move(failure), run, std::move(check));
}

void dump_run(const std::string& directory, const Request& request, const RunResponse& response) {
  for (const Step& step : request.get_steps()) {
    if (step.is_leaf()) dump_tensor(directory, step.graph, request.get_node_id(step), step.value);
  }
  for (const NodeOutput& output : response.nodes) {
    const Step& step = request.get_steps()[output.step];
    if (!output.bytes) continue;
    dump_tensor(directory, step.graph, request.get_node_id(step), {step.value.type, *output.bytes});
  }
}

}  // namespace temper::fuzz
