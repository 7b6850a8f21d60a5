// Divides `attention` into tasks. Enough consecutive tokens of one sequence are computed by panels.
// Any other token is computed by rows, with a task for each split (split-KV). No choice here
// affects a result: attention.h fixes the order of all sums.
#include "runtime/cpu/attention.h"

#include <cmath>
#include <limits>

#include "runtime/base/arithmetic.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/scratch.h"

namespace temper::cpu {
namespace {

// For larger heads, query panels fit in no cache, and their scratch would far exceed the tensors.
constexpr int64_t kMaxPanelHeadDim = 1024;

// Consecutive tokens of one sequence whose ranges have no gap between them.
struct TokenGroup {
  int64_t first_token;
  int64_t token_count;
};

// The positions [first, end) of one token's range.
struct Split {
  int64_t token;
  int64_t first;
  int64_t end;
};

struct AttentionPlan : AttentionExtents {
  AttentionPlan(const KernelRequest& request, Processor processor)
      : AttentionExtents(from_inputs(request.inputs)),
        thread_count(static_cast<int64_t>(processor.thread_count)),
        panel_width(get_float_routines(processor.set).panel_width),
        max_group_tokens(choose_max_group_tokens()),
        max_split_count(choose_max_split_count()),
        scratch(get_byte_count(ElementType::f32, get_scratch_size()), processor.thread_count,
                std::max(token_count, max_split_count) * kv_head_count) {}

  // Few tokens give too few panel tasks, but long ranges have enough splits.
  bool is_split_only() const {
    return token_count * get_group_size() < 32 && token_count * kv_head_count <= 16 &&
           get_position_capacity() >= 2 * kSplitLength;
  }

  // Large groups amortize the conversion of the cache best, but each thread needs several tasks.
  int64_t choose_max_group_tokens() const {
    if (is_split_only() || head_dim < kScoreChainCount || head_dim > kMaxPanelHeadDim) return 1;
    // The panels of a task must stay in the L2 cache.
    int64_t query_count =
        std::min<int64_t>(head_dim <= 128 ? 128 : 64, kMaxPanelCount * panel_width);
    while (query_count > panel_width && query_count >= 4 * get_group_size() &&
           token_count * head_count < 2 * thread_count * query_count) {
      query_count /= 2;
    }
    return std::clamp<int64_t>(query_count / get_group_size(), 1, token_count);
  }

  // The splits of one parallel loop. More take further loops, which bounds the workspace.
  int64_t choose_max_split_count() const {
    const int64_t limit = std::max<int64_t>(32, 8 * thread_count / kv_head_count);
    const int64_t per_token = divide_rounding_up(get_position_capacity(), kSplitLength);
    return std::min(limit, std::min(limit, token_count) * std::clamp<int64_t>(per_token, 1, limit));
  }

  // Returns the number of floats that one thread needs for any task.
  int64_t get_scratch_size() const {
    if (max_group_tokens == 1) return get_row_scratch_size(head_dim);
    return std::max(get_row_scratch_size(head_dim),
                    get_panel_scratch_size(max_group_tokens * get_group_size(), head_dim));
  }

  // The workspace has these arrays, after the threads' scratch.
  struct Workspace {
    float* split_sums;  // [split][head][head_dim]
    TokenGroup* groups;
    Split* splits;
    QuerySoftmax* split_softmax;   // [split][head]
    QuerySoftmax* merged_softmax;  // [head], of the token whose splits are being merged.
  };

  int64_t get_split_sums_bytes() const {
    return round_up<int64_t>(max_split_count * head_count * head_dim * int64_t{sizeof(float)}, 64);
  }
  size_t get_workspace_bytes() const {
    return scratch.get_size_bytes() + get_split_sums_bytes() + token_count * sizeof(TokenGroup) +
           max_split_count * sizeof(Split) +
           (max_split_count + 1) * head_count * sizeof(QuerySoftmax);
  }
  Workspace get_workspace(const Operands& operands) const {
    std::byte* sums = operands.workspace + scratch.get_size_bytes();
    auto* groups = pointer_cast<TokenGroup>(sums + get_split_sums_bytes());
    auto* splits = reinterpret_cast<Split*>(groups + token_count);
    auto* softmax = reinterpret_cast<QuerySoftmax*>(splits + max_split_count);
    return {pointer_cast<float>(sums), groups, splits, softmax,
            softmax + max_split_count * head_count};
  }

  int64_t thread_count;
  int64_t panel_width;
  int64_t max_group_tokens;
  int64_t max_split_count;
  ThreadScratch scratch;
};

class Attention final : public CpuKernel, AttentionPlan {
 public:
  Attention(const KernelRequest& request, const AttentionPlan& plan, InstructionSet set)
      : CpuKernel(plan.is_split_only() ? "attention_split" : "attention",
                  plan.get_workspace_bytes()),
        AttentionPlan(plan),
        attention_(get_attention_routines(set)),
        vectors_(get_vector_routines(set)),
        floats_(get_float_routines(set)),
        layouts_(get_layout_routines(set)),
        type_(request.inputs[1].element),
        transform_{request.attributes.scale, request.attributes.softcap} {}

  void run(const Operands& operands, ThreadPool& pool) const override {
    const std::span<TokenGroup> groups = group_tokens(operands);
    const auto row_groups = std::ranges::partition(groups, [&](const TokenGroup& group) {
      return group.token_count > 1 && 2 * group.token_count * get_group_size() > panel_width;
    });
    run_panels(operands, pool, {groups.begin(), row_groups.begin()});
    run_rows(operands, pool, row_groups);
  }

 private:
  static const TokenRange& get_range(const Operands& operands, int64_t token) {
    return pointer_cast<TokenRange>(operands.inputs[4])[token];
  }
  static const float* get_sinks(const Operands& operands) {
    constexpr size_t kPosition = get_sinks_position(Op::attention);
    return operands.inputs.size() > kPosition ? pointer_cast<float>(operands.inputs[kPosition])
                                              : nullptr;
  }
  const int32_t* get_page_table(const Operands& operands, const TokenRange& range) const {
    return pointer_cast<int32_t>(operands.inputs[3]) + range.sequence * max_pages_per_sequence;
  }
  const float* get_query(const Operands& operands, int64_t token, int64_t head) const {
    return pointer_cast<float>(operands.inputs[0]) + (token * head_count + head) * head_dim;
  }
  float* get_output(const Operands& operands, int64_t token, int64_t head) const {
    return pointer_cast<float>(operands.output) + (token * head_count + head) * head_dim;
  }

  AttentionHead make_head(const Operands& operands, int64_t token, int64_t kv_head) const {
    const int64_t row_bytes = get_byte_count(type_, head_dim);
    const int64_t head_bytes = page_size * row_bytes;
    return {.attention = attention_,
            .vectors = vectors_,
            .floats = floats_,
            .layouts = layouts_,
            .type = type_,
            .transform = transform_,
            .sinks = find_sink(get_sinks(operands), kv_head * get_group_size()),
            .head_dim = head_dim,
            .group_size = get_group_size(),
            .token_stride = head_count * head_dim,
            .page_size = page_size,
            .row_bytes = row_bytes,
            .page_bytes = kv_head_count * head_bytes,
            .keys = operands.inputs[1] + kv_head * head_bytes,
            .values = operands.inputs[2] + kv_head * head_bytes,
            .pages = get_page_table(operands, get_range(operands, token))};
  }

  bool is_in_cache(const Operands& operands, const TokenRange& range) const {
    if (!is_valid_range(range)) return false;
    const int64_t last_entry = (range.end - 1) / page_size;
    const int32_t* table = get_page_table(operands, range);
    return std::all_of(table + range.first / page_size, table + last_entry + 1,
                       [&](int32_t page) { return page >= 0 && page < page_count; });
  }

  // Lists the token groups in the workspace, and writes the output of tokens with empty or invalid
  // ranges.
  std::span<TokenGroup> group_tokens(const Operands& operands) const {
    TokenGroup* const groups = get_workspace(operands).groups;
    size_t count = 0;
    const TokenRange* previous = nullptr;
    for (int64_t token = 0; token < token_count; ++token) {
      const TokenRange& range = get_range(operands, token);
      if (!is_in_cache(operands, range)) {
        std::fill_n(get_output(operands, token, 0), head_count * head_dim,
                    range.end <= range.first ? 0 : std::numeric_limits<float>::quiet_NaN());
        previous = nullptr;
        continue;
      }
      if (previous != nullptr && groups[count - 1].token_count < max_group_tokens &&
          previous->sequence == range.sequence && range.first <= previous->end &&
          previous->first <= range.end) {
        ++groups[count - 1].token_count;
      } else {
        groups[count++] = {token, 1};
      }
      previous = &range;
    }
    return {groups, count};
  }

  void run_panels(const Operands& operands, ThreadPool& pool,
                  std::span<const TokenGroup> groups) const {
    if (groups.empty()) return;
    const int64_t group_count = std::ssize(groups);
    int64_t position_count = 0;
    for (const TokenGroup& group : groups) {
      const TokenRange& range = get_range(operands, group.first_token + group.token_count - 1);
      position_count += group.token_count * (range.end - range.first);
    }
    const auto run_task = [&](int64_t task, std::byte* memory) {
      const auto [token, count] = groups[task % group_count];
      const int64_t kv_head = task / group_count;
      const int64_t head = kv_head * get_group_size();
      attend_by_panels(make_head(operands, token, kv_head), get_query(operands, token, head),
                       &get_range(operands, token), count, pointer_cast<float>(memory),
                       get_output(operands, token, head));
    };
    scratch.for_each(pool, operands.workspace, kv_head_count * group_count,
                     get_matmul_grain(position_count / group_count, get_group_size(), 8 * head_dim),
                     run_task);
  }

  // Lists the splits of all tokens of `groups`, and runs them up to max_split_count at a time.
  void run_rows(const Operands& operands, ThreadPool& pool,
                std::span<const TokenGroup> groups) const {
    Split* const splits = get_workspace(operands).splits;
    int64_t count = 0;
    const auto flush_splits = [&] {
      compute_splits(operands, pool, std::span(splits, count));
      merge_splits(operands, pool, std::span(splits, count));
      count = 0;
    };
    for (const TokenGroup& group : groups) {
      for (int64_t index = 0; index < group.token_count; ++index) {
        const TokenRange& range = get_range(operands, group.first_token + index);
        for (int64_t first = range.first; first < range.end; first = splits[count++].end) {
          if (count == max_split_count) flush_splits();
          splits[count] = {group.first_token + index, first,
                           get_aligned_end(first, range.end, kSplitLength)};
        }
      }
    }
    if (count > 0) flush_splits();
  }

  void compute_splits(const Operands& operands, ThreadPool& pool,
                      std::span<const Split> splits) const {
    int64_t position_count = 0;
    int64_t max_length = 0;
    for (const Split& split : splits) {
      position_count += split.end - split.first;
      max_length = std::max(max_length, split.end - split.first);
    }
    // Reading complete pages is fastest, so a task covers as many KV heads as keep the longest task
    // near half of a thread's work.
    const int64_t tasks_per_split =
        std::max<int64_t>(1, (2 * thread_count * max_length + position_count / 2) / position_count);
    const int64_t task_kv_heads = divide_rounding_up(kv_head_count, tasks_per_split);

    const Workspace workspace = get_workspace(operands);
    const int64_t split_count = std::ssize(splits);
    const auto run_task = [&](int64_t task, std::byte* memory) {
      const Split& split = splits[task % split_count];
      const int64_t kv_head = task / split_count * task_kv_heads;
      const int64_t head = kv_head * get_group_size();
      const int64_t slot = task % split_count * head_count + head;
      attend_by_rows(make_head(operands, split.token, kv_head),
                     {.kv_head_count = std::min(task_kv_heads, kv_head_count - kv_head),
                      .first = split.first,
                      .range_end = get_range(operands, split.token).end,
                      .queries = get_query(operands, split.token, head),
                      .sums = workspace.split_sums + slot * head_dim,
                      .softmax = workspace.split_softmax + slot},
                     pointer_cast<float>(memory));
    };
    const int64_t grain = get_matmul_grain(position_count / split_count,
                                           task_kv_heads * get_group_size(), 8 * head_dim);
    scratch.for_each(pool, operands.workspace,
                     divide_rounding_up(kv_head_count, task_kv_heads) * split_count, grain,
                     run_task);
  }

  // Merges each of `splits` into the output of its token, which is normalized after its last split.
  void merge_splits(const Operands& operands, ThreadPool& pool,
                    std::span<const Split> splits) const {
    const Workspace workspace = get_workspace(operands);
    const auto merge_split = [&](int64_t index, int64_t head) {
      const Split& split = splits[index];
      const TokenRange& range = get_range(operands, split.token);
      QuerySoftmax& merged = workspace.merged_softmax[head];
      float* out = get_output(operands, split.token, head);
      if (split.first == range.first) {
        merged = {};
        std::fill_n(out, head_dim, 0.0F);
      }
      const int64_t slot = index * head_count + head;
      attention_.merge_query(workspace.split_softmax[slot], workspace.split_sums + slot * head_dim,
                             head_dim, merged, out);
      if (split.end != range.end) return;
      normalize_sums(vectors_, out, head_dim, merged.maximum[0], merged.total[0],
                     find_sink(get_sinks(operands), head), out);
    };
    const int64_t grain = get_elementwise_grain(std::ssize(splits) * head_dim);
    pool.parallel_for(head_count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t index = 0; index < std::ssize(splits); ++index) {
        for (int64_t head = begin; head < end; ++head) merge_split(index, head);
      }
    });
  }

  const AttentionRoutines& attention_;
  const VectorRoutines& vectors_;
  const FloatRoutines& floats_;
  const LayoutRoutines& layouts_;
  ElementType type_;
  ScoreTransform transform_;
};

}  // namespace

void normalize_sums(const VectorRoutines& vectors, const float* sums, int64_t count, float maximum,
                    float total, const float* sink, float* to) {
  float factor = 1 / total;
  if (sink != nullptr) {
    const float new_maximum = std::max(maximum, *sink);
    const float rescaling = std::exp(maximum - new_maximum);
    factor = rescaling / (total * rescaling + std::exp(*sink - new_maximum));
  }
  vectors.shift_and_scale(sums, count, -0.0F, factor, to);
}

void AttentionHead::get_row_offsets(int64_t first, int64_t count, int64_t* offsets) const {
  const int32_t* page = pages + first / page_size;
  for (int64_t row = first % page_size; count > 0; row = 0, ++page) {
    const int64_t row_count = std::min(count, page_size - row);
    const int64_t start = *page * page_bytes + row * row_bytes;
    for (int64_t index = 0; index < row_count; ++index) *offsets++ = start + index * row_bytes;
    count -= row_count;
  }
}

KernelPointer prepare_attention(const KernelRequest& request, Processor processor) {
  return std::make_unique<Attention>(request, AttentionPlan(request, processor), processor.set);
}

}  // namespace temper::cpu
