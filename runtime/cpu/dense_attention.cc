// `dense_attention`, as an online softmax over blocks of keys with the panel routines of
// `attention`. A task is one panel, whose lanes are queries that share a KV head.
#include <limits>

#include "runtime/cpu/attention.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/scratch.h"
#include "runtime/cpu/strided.h"
#include "runtime/graph/strided_problems.h"

namespace temper::cpu {
namespace {

struct DenseAttentionPlan : DenseAttentionExtents {
  DenseAttentionPlan(const DenseAttentionProblem& problem, Processor processor)
      : DenseAttentionExtents(problem.extents),
        lane_count(get_float_routines(processor.set).panel_width),
        padded_dim(std::max(head_dim, kScoreChainCount)),
        max_row_count(std::clamp<int64_t>(key_count, 1, kPositionBlockSize)),
        panel_count(divide_rounding_up(group_size * query_count, lane_count)),
        task_count(problem.batch_shape.get_product() * (head_count / group_size) * panel_count),
        grain(get_matmul_grain(lane_count, key_count, head_dim + value_dim)),
        scratch(
            get_byte_count(ElementType::f32, (padded_dim + value_dim + max_row_count) * lane_count +
                                                 max_row_count * std::max(padded_dim, value_dim)),
            processor.thread_count, divide_rounding_up(task_count, grain)) {}

  int64_t lane_count;
  int64_t padded_dim;     // Of queries and keys, which are padded with zeros.
  int64_t max_row_count;  // Of a block of keys.
  int64_t panel_count;    // Per KV head.
  int64_t task_count;
  int64_t grain;
  ThreadScratch scratch;
};

class DenseAttention final : public CpuKernel, DenseAttentionPlan {
 public:
  DenseAttention(const KernelRequest& request, const DenseAttentionProblem& problem,
                 const DenseAttentionPlan& plan, InstructionSet set)
      : CpuKernel("dense_attention", plan.scratch.get_size_bytes()),
        DenseAttentionPlan(plan),
        attention_(get_attention_routines(set)),
        vectors_(get_vector_routines(set)),
        panel_routines_(get_float_routines(set).get_panel_routines(ElementType::f32)),
        query_and_mask_batches_(problem.batch_shape, problem.batch_strides[0],
                                problem.batch_strides[3]),
        key_and_value_batches_(problem.batch_shape, problem.batch_strides[1],
                               problem.batch_strides[2]),
        transform_{request.attributes.scale, request.attributes.softcap} {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    scratch.for_each(pool, operands.workspace, task_count, grain,
                     [&](int64_t task, std::byte* memory) {
                       run_task(operands, make_panel(task, pointer_cast<float>(memory)));
                     });
  }

 private:
  struct Panel {
    int64_t batch;
    int64_t kv_head;
    int64_t first_row;  // Counts the queries of all heads of the batch entry.
    int64_t active_lane_count;
    float* queries;  // [padded_dim][lane]
    float* sums;     // [value_dim][lane]
    float* scores;   // [key][lane]
    float* block;    // Rows of keys or of values, or one row of another operand.
  };

  Panel make_panel(int64_t task, float* memory) const {
    const int64_t kv_head_count = head_count / group_size;
    const int64_t kv_head = task / panel_count % kv_head_count;
    const int64_t row_count = group_size * query_count;
    const int64_t first = task % panel_count * lane_count;
    float* sums = memory + padded_dim * lane_count;
    float* scores = sums + value_dim * lane_count;
    return {.batch = task / panel_count / kv_head_count,
            .kv_head = kv_head,
            .first_row = kv_head * row_count + first,
            .active_lane_count = std::min(lane_count, row_count - first),
            .queries = memory,
            .sums = sums,
            .scores = scores,
            .block = scores + max_row_count * lane_count};
  }

  // Returns the offset of the query, or of the mask row, with the index `row` in its batch entry.
  int64_t get_row_offset(const AttentionOperand& operand, int64_t row) const {
    return operand.get_row_offset(row / query_count, row % query_count);
  }

  // Converts `count` values of a row of `operand`, from `offset` on, to f32 at `to`.
  void load_row(const AttentionOperand& operand, const std::byte* tensor, int64_t offset,
                int64_t count, float* to) const {
    if (count == 0) return;
    FloatReader(vectors_, operand.type, operand.column_stride).copy(tensor, offset, count, to);
  }

  void run_task(const Operands& operands, const Panel& panel) const {
    const auto [query_start, mask_start] = query_and_mask_batches_.get_offsets(panel.batch);
    const auto [key_start, value_start] = key_and_value_batches_.get_offsets(panel.batch);
    std::fill(panel.queries, panel.scores, 0.0F);
    int64_t mask_offsets[kMaxPanelWidth];
    for (int64_t lane = 0; lane < panel.active_lane_count; ++lane) {
      mask_offsets[lane] = mask_start + get_row_offset(mask, panel.first_row + lane);
      load_row(queries, operands.inputs[0],
               query_start + get_row_offset(queries, panel.first_row + lane), head_dim,
               panel.block);
      for (int64_t index = 0; index < head_dim; ++index) {
        panel.queries[index * lane_count + lane] = panel.block[index];
      }
    }
    PanelSoftmax softmax;
    for (int64_t first = 0; first < key_count; first += max_row_count) {
      const int64_t row_count = std::min(max_row_count, key_count - first);
      for (int64_t row = 0; row < row_count; ++row) {
        float* key = panel.block + row * padded_dim;
        load_row(keys, operands.inputs[1],
                 key_start + keys.get_row_offset(panel.kv_head, first + row), head_dim, key);
        std::fill(key + head_dim, key + padded_dim, 0.0F);
      }
      attention_.compute_panel_scores(panel.block, row_count, padded_dim, panel.queries,
                                      panel.scores);
      attention_.transform_scores(panel.scores, row_count * lane_count, transform_);
      if (has_mask) add_mask(operands.inputs[3], mask_offsets, first, row_count, panel);
      attention_.update_panel_softmax(panel.scores, row_count, {}, nullptr, softmax, panel.sums,
                                      value_dim);
      accumulate_values(operands.inputs[2],
                        value_start + values.get_row_offset(panel.kv_head, first), row_count,
                        panel);
    }
    store_results(operands, panel, softmax);
  }

  // Adds the masks of `row_count` keys from `first` to the scores. `offsets` has each lane's row.
  void add_mask(const std::byte* tensor, const int64_t* offsets, int64_t first, int64_t row_count,
                const Panel& panel) const {
    constexpr float kBooleanMasks[] = {-std::numeric_limits<float>::infinity(), 0};
    const bool is_boolean = mask.type == ElementType::boolean;
    float masks[kPositionBlockSize];
    for (int64_t lane = 0; lane < panel.active_lane_count; ++lane) {
      load_row(mask, tensor, offsets[lane] + first * mask.column_stride, row_count, masks);
      for (int64_t row = 0; row < row_count; ++row) {
        panel.scores[row * lane_count + lane] +=
            is_boolean ? kBooleanMasks[masks[row] != 0 ? 1 : 0] : masks[row];
      }
    }
  }

  void accumulate_values(const std::byte* tensor, int64_t offset, int64_t row_count,
                         const Panel& panel) const {
    for (int64_t row = 0; row < row_count; ++row) {
      load_row(values, tensor, offset + row * values.row_stride, value_dim,
               panel.block + row * value_dim);
    }
    panel_routines_.multiply({.left = panel.block,
                              .row_stride = 1,
                              .depth_stride = value_dim,
                              .row_count = value_dim,
                              .depth = row_count,
                              .panel = panel.scores,
                              .panel_stride = lane_count,
                              .out = panel.sums,
                              .out_stride = lane_count,
                              .accumulate = true});
  }

  void store_results(const Operands& operands, const Panel& panel,
                     const PanelSoftmax& softmax) const {
    for (int64_t lane = 0; lane < panel.active_lane_count; ++lane) {
      const int64_t row = panel.first_row + lane;
      float sink = 0;
      if (has_sinks) {
        sink = pointer_cast<float>(operands.inputs.back())[row / query_count * sink_stride];
      }
      if (softmax.total[lane] == 0) {
        std::fill_n(panel.block, value_dim, 0.0F);
      } else {
        for (int64_t index = 0; index < value_dim; ++index) {
          panel.block[index] = panel.sums[index * lane_count + lane];
        }
        normalize_sums(vectors_, panel.block, value_dim, softmax.maximum[lane], softmax.total[lane],
                       has_sinks ? &sink : nullptr, panel.block);
      }
      store_values(vectors_, panel.block, value_dim, queries.type, operands.output,
                   (panel.batch * head_count * query_count + row) * value_dim);
    }
  }

  const AttentionRoutines& attention_;
  const VectorRoutines& vectors_;
  PanelRoutines panel_routines_;
  StridedIterator query_and_mask_batches_;
  StridedIterator key_and_value_batches_;
  ScoreTransform transform_;
};

}  // namespace

KernelPointer prepare_dense_attention(const KernelRequest& request, Processor processor) {
  const DenseAttentionProblem problem(request.inputs);
  return std::make_unique<DenseAttention>(request, problem, DenseAttentionPlan(problem, processor),
                                          processor.set);
}

}  // namespace temper::cpu
