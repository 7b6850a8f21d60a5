// The fused kernels: a prologue alone, and a prologue with linears, additions and a gate.
//
// All linears run in one parallel loop, so threads wait once for Q, K and V, and once for the gate
// and up matrices. A task finishes its tile of the output while that is in the cache, and a value
// that no later node reads never leaves the thread's scratch. Every value has the bits that the
// unfused kernels give it, so results still depend on neither the batch nor the thread count.
#include <numeric>

#include "runtime/cpu/blocked_linear.h"
#include "runtime/cpu/fused_rows.h"

namespace temper::cpu {
namespace {

using Role = FusionRole;

class FusedRows final : public FusedCpuKernel {
 public:
  explicit FusedRows(RowPrologue prologue)
      : FusedCpuKernel(
            {.name = "cpu_fused_rows", .workspace_bytes = prologue.get_workspace_bytes()}),
        prologue_(std::move(prologue)) {}

  void run(std::span<const Operands> nodes, ThreadPool& pool) const override {
    prologue_.run(nodes, pool);
  }

 private:
  RowPrologue prologue_;
};

struct Branch {
  std::unique_ptr<const BlockedLinear> linear;
  size_t node;
  std::optional<size_t> addition;
  size_t addend_input = 0;
  int64_t addend_stride = 0;
  size_t staged_offset = 0;  // After the threads' scratch.
  bool stages = true;        // False if an earlier branch has the same weight type.
  // A task computes one block of tokens for `tile_rows` rows, which are whole blocks of rows.
  int64_t tile_rows = 0;

  int64_t get_row_tile_count() const {
    return divide_rounding_up(linear->get_blocking().row_count, tile_rows);
  }
  int64_t get_task_count() const {
    return linear->get_blocking().get_token_block_count() * get_row_tile_count();
  }
};

struct Gate {
  size_t branch;  // The one that the activation reads.
  size_t activation;
  size_t product;
  std::optional<size_t> quantization;
  VectorRoutines::Unary activate;
};

struct FusedLinearPlan {
  std::vector<Branch> branches;
  std::optional<Gate> gate;
  size_t staged_bytes = 0;
  int64_t task_count = 0;
  int64_t grain = INT64_MAX;
  // A thread's scratch is one tile for each linear of a task, and then that of a linear.
  int64_t tile_bytes = 0;
  int64_t linear_scratch_bytes = 0;

  int64_t get_tiles_bytes() const { return (gate ? 2 : 1) * tile_bytes; }
};

// The tokens and rows of one task, in outputs that have `output_row_count` rows.
struct Tile {
  int64_t first_token;
  int64_t token_count;
  int64_t first_row;
  int64_t row_count;
  int64_t output_row_count;

  int64_t get_offset() const { return first_token * output_row_count + first_row; }

  // Returns this tile of the output of `node` if that is stored, and otherwise `buffer`.
  FloatRows locate(const Operands& node, float* buffer) const {
    if (node.output == nullptr) return {buffer, row_count};
    return {pointer_cast<float>(node.output) + get_offset(), output_row_count};
  }

  // Calls apply(count, pointer into each of `tensors`) for runs that cover the tile.
  template <class Apply, class... Rows>
  void for_each_run(const Apply& apply, Rows... tensors) const {
    if (((tensors.stride == row_count) && ...))
      return apply(token_count * row_count, tensors.data...);
    for (int64_t token = 0; token < token_count; ++token) {
      apply(row_count, tensors.get_row(token)...);
    }
  }
};

class FusedLinear final : public FusedCpuKernel, FusedLinearPlan {
 public:
  FusedLinear(RowPrologue prologue, FusedLinearPlan&& plan, const ThreadScratch& scratch,
              const VectorRoutines& routines)
      : FusedCpuKernel({.name = "cpu_fused_linear",
                        .workspace_bytes = std::max(prologue.get_workspace_bytes(),
                                                    scratch.get_size_bytes() + plan.staged_bytes)}),
        FusedLinearPlan(std::move(plan)),
        prologue_(std::move(prologue)),
        scratch_(scratch),
        routines_(routines) {}

  void run(std::span<const Operands> nodes, ThreadPool& pool) const override {
    prologue_.run(nodes, pool);
    for (const Branch& branch : branches) {
      if (!branch.stages) continue;
      branch.linear->stage_activations(nodes[branch.node], get_staged(nodes, branch), pool);
    }
    scratch_.for_each(pool, nodes[0].workspace, task_count, grain,
                      [&](int64_t task, std::byte* scratch) { run_task(nodes, task, scratch); });
  }

 private:
  std::byte* get_staged(std::span<const Operands> nodes, const Branch& branch) const {
    return nodes[0].workspace + scratch_.get_size_bytes() + branch.staged_offset;
  }

  void run_task(std::span<const Operands> nodes, int64_t task, std::byte* scratch) const {
    auto branch = branches.begin();
    for (; task >= branch->get_task_count(); ++branch) task -= branch->get_task_count();
    const LinearBlocking& blocking = branch->linear->get_blocking();
    const int64_t token = task / branch->get_row_tile_count() * blocking.block_tokens;
    const int64_t row = task % branch->get_row_tile_count() * branch->tile_rows;
    const Tile tile{token, std::min(blocking.block_tokens, blocking.token_count - token), row,
                    std::min(branch->tile_rows, blocking.row_count - row), blocking.row_count};
    auto* buffer = pointer_cast<float>(scratch);
    std::byte* linear_scratch = scratch + get_tiles_bytes();
    if (!gate) {
      compute_branch(nodes, *branch, tile, buffer, linear_scratch);
      return;
    }
    const FloatRows gates =
        compute_branch(nodes, branches[gate->branch], tile, buffer, linear_scratch);
    const FloatRows ups = compute_branch(nodes, branches[1 - gate->branch], tile,
                                         pointer_cast<float>(scratch + tile_bytes), linear_scratch);
    compute_gate(nodes, *gate, tile, gates, ups, buffer);
  }

  // Returns the branch's last value, which is in `buffer` unless it is stored.
  FloatRows compute_branch(std::span<const Operands> nodes, const Branch& branch, const Tile& tile,
                           float* buffer, std::byte* linear_scratch) const {
    const FloatRows dots = tile.locate(nodes[branch.node], buffer);
    for (int64_t row = 0; row < tile.row_count; row += branch.linear->get_blocking().block_rows) {
      branch.linear->multiply_block(nodes[branch.node], {get_staged(nodes, branch),
                                                         tile.first_token,
                                                         tile.first_row + row,
                                                         {dots.data + row, dots.stride},
                                                         linear_scratch});
    }
    if (!branch.addition) return dots;
    const Operands& addition = nodes[*branch.addition];
    const FloatRows addends{pointer_cast<float>(addition.inputs[branch.addend_input]) +
                                tile.first_token * branch.addend_stride + tile.first_row,
                            branch.addend_stride};
    const FloatRows sums = tile.locate(addition, buffer);
    tile.for_each_run([&](int64_t count, const float* dot, const float* addend,
                          float* sum) { routines_.add(dot, addend, count, sum); },
                      dots, addends, sums);
    return sums;
  }

  void compute_gate(std::span<const Operands> nodes, const Gate& indices, const Tile& tile,
                    FloatRows gates, FloatRows ups, float* buffer) const {
    const FloatRows activated = tile.locate(nodes[indices.activation], buffer);
    tile.for_each_run(
        [&](int64_t count, const float* from, float* to) { indices.activate(from, count, to); },
        gates, activated);
    const FloatRows products = tile.locate(nodes[indices.product], buffer);
    tile.for_each_run([&](int64_t count, const float* left, const float* right,
                          float* to) { routines_.multiply(left, right, count, to); },
                      activated, ups, products);
    if (!indices.quantization) return;
    constexpr ElementType kType = ElementType::q8_activation;
    for (int64_t token = 0; token < tile.token_count; ++token) {
      const int64_t offset = tile.get_offset() + token * tile.output_row_count;
      routines_.convert_from_f32(
          kType, products.get_row(token), tile.row_count,
          nodes[*indices.quantization].output + get_byte_count(kType, offset));
    }
  }

  RowPrologue prologue_;
  ThreadScratch scratch_;
  const VectorRoutines& routines_;
};

// Returns a branch without a linear if its weights have no blocked kernel.
Branch make_branch(const Fusion& fusion, size_t index, Processor processor) {
  Branch branch{.node = fusion.get_node_index(Role::linear, index),
                .addition = fusion.find_node(Role::addition, index)};
  const KernelRequest& request = fusion.nodes[branch.node].request;
  branch.linear = is_float(request.inputs[1].element)
                      ? prepare_streamed_float_linear(request, processor)
                      : prepare_quantized_linear(request, processor);
  if (branch.linear) branch.tile_rows = branch.linear->get_blocking().block_rows;
  if (branch.addition) {
    branch.addend_input = fusion.nodes[*branch.addition].get_other_input();
    branch.addend_stride = fusion.nodes[*branch.addition].get_addend_stride();
  }
  return branch;
}

// Gives each weight type one copy of the staged activations.
void assign_staged_offsets(const Fusion& fusion, FusedLinearPlan& plan) {
  const auto get_type = [&](const Branch& branch) {
    return fusion.nodes[branch.node].request.inputs[1].element;
  };
  for (Branch& branch : plan.branches) {
    const Branch& first = *std::ranges::find(plan.branches, get_type(branch), get_type);
    branch.stages = &first == &branch;
    branch.staged_offset = branch.stages ? plan.staged_bytes : first.staged_offset;
    if (!branch.stages) continue;
    plan.staged_bytes += round_up<size_t>(branch.linear->get_blocking().staged_bytes, 64);
  }
}

// Gives the two branches the same tiles. Returns false if their token blocks differ.
bool plan_gate(const Fusion& fusion, size_t activation, const VectorRoutines& routines,
               FusedLinearPlan& plan) {
  const FusedNode& node = fusion.nodes[activation];
  plan.gate = Gate{node.branch, activation, fusion.get_node_index(Role::product),
                   fusion.find_node(Role::quantization),
                   routines.get_elementwise_loop(node.request.op).unary};
  Branch& first = plan.branches[0];
  Branch& second = plan.branches[1];
  const int64_t unit = plan.gate->quantization ? kSliceSize : 1;
  first.tile_rows = second.tile_rows = std::lcm(unit, std::lcm(first.tile_rows, second.tile_rows));
  return first.linear->get_blocking().block_tokens == second.linear->get_blocking().block_tokens;
}

std::optional<FusedLinearPlan> plan_linears(const Fusion& fusion, Processor processor) {
  FusedLinearPlan plan;
  for (size_t index = 0; index < fusion.get_branch_count(); ++index) {
    if (!plan.branches.emplace_back(make_branch(fusion, index, processor)).linear)
      return std::nullopt;
  }
  assign_staged_offsets(fusion, plan);
  const auto activation = fusion.find_first_node(Role::activation);
  if (activation && !plan_gate(fusion, *activation, get_vector_routines(processor.set), plan)) {
    return std::nullopt;
  }
  for (const Branch& branch : plan.branches) {
    const LinearBlocking& blocking = branch.linear->get_blocking();
    if (!plan.gate || plan.task_count == 0) plan.task_count += branch.get_task_count();
    plan.grain = std::min(plan.grain, blocking.grain);
    const int64_t tile_bytes =
        get_byte_count(ElementType::f32, blocking.block_tokens * branch.tile_rows);
    plan.tile_bytes = std::max(plan.tile_bytes, round_up<int64_t>(tile_bytes, 64));
    plan.linear_scratch_bytes = std::max(plan.linear_scratch_bytes, blocking.scratch_bytes);
  }
  return plan;
}

}  // namespace

FusedKernel prepare_fused_kernel(const Fusion& fusion, Processor processor) {
  // The ops on heads are a small part of a pass, and have no thread wait for one token.
  for (const Role role : {Role::head_norm, Role::rope, Role::cache_write, Role::attention}) {
    if (fusion.has_role(role)) return {};
  }
  RowPrologue prologue(fusion, processor);
  if (!fusion.has_role(Role::linear)) return {std::make_unique<FusedRows>(std::move(prologue))};

  std::optional<FusedLinearPlan> plan = plan_linears(fusion, processor);
  if (!plan) return {};
  // The linears read the result of the prologue from memory.
  const uint32_t stored_node_mask = (1U << prologue.size()) >> 1;
  const ThreadScratch scratch(plan->get_tiles_bytes() + plan->linear_scratch_bytes,
                              processor.thread_count,
                              divide_rounding_up(plan->task_count, plan->grain));
  return {std::make_unique<FusedLinear>(std::move(prologue), std::move(*plan), scratch,
                                        get_vector_routines(processor.set)),
          stored_node_mask};
}

}  // namespace temper::cpu
