#include "bench/planner/ggml_planner.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/graph/analysis.h"

namespace temper::bench {
namespace {

// ggml has four axes, the fastest first.
using GgmlShape = std::array<int64_t, 4>;

GgmlShape to_ggml_shape(const Extents& shape) {
  GgmlShape extents{1, 1, 1, 1};
  std::ranges::reverse_copy(shape, extents.begin());
  return extents;
}

ggml_tensor* add_permute(ggml_context* context, ggml_tensor* input, const Extents& axes) {
  std::array<int, 4> targets{0, 1, 2, 3};
  const size_t last = axes.size() - 1;
  for (size_t axis = 0; axis <= last; ++axis) {
    targets[last - static_cast<size_t>(axes[axis])] = static_cast<int>(last - axis);
  }
  return ggml_permute(context, input, targets[0], targets[1], targets[2], targets[3]);
}

ggml_tensor* translate_node(ggml_context* context, Op op, const Attributes& attributes,
                            const GgmlShape& shape, ggml_tensor* first, ggml_tensor* second) {
  switch (op) {
    case Op::input:
    case Op::weights:
    case Op::state: return ggml_new_tensor(context, GGML_TYPE_F32, 4, shape.data());
    case Op::add: return ggml_add(context, first, second);
    case Op::mul: return ggml_mul(context, first, second);
    case Op::silu: return ggml_silu(context, first);
    case Op::softmax: return ggml_soft_max(context, first);
    case Op::linear: return ggml_mul_mat(context, second, first);
    case Op::permute: return add_permute(context, first, attributes.axes);
    case Op::slice: return ggml_view_2d(context, first, shape[0], shape[1], first->nb[1], 0);
    case Op::rms_norm:
      return ggml_mul(context, ggml_rms_norm(context, first, attributes.epsilon), second);
    case Op::reshape:
      return (ggml_is_contiguous(first) ? ggml_reshape_4d : ggml_cont_4d)(
          context, first, shape[0], shape[1], shape[2], shape[3]);
    case Op::dot: {
      ggml_tensor* rows = ggml_transpose(context, second);
      return ggml_mul_mat(context, ggml_is_transposed(rows) ? ggml_cont(context, rows) : rows,
                          first);
    }
    case Op::cast:
    case Op::sub:
    case Op::maximum... Op::sigmoid:
    case Op::sum... Op::dense_attention:
    case Op::indexed_linear:
    case Op::gelu_tanh:
    case Op::gelu_erf:
    case Op::layer_norm:
    case Op::rope:
    case Op::gather:
    case Op::cache_write:
    case Op::attention: break;
  }
  fail(ErrorCode::unsupported, "no graph family has a {}", get_name(op));
}

}  // namespace

GgmlReserve reserve_with_ggml(const Graph& graph) {
  const Analysis analysis = analyze_graph(graph);
  const size_t max_tensor_count = graph.size() * 5 / 4 + 16;
  const ggml_context_ptr context(ggml_init({max_tensor_count * ggml_tensor_overhead() +
                                                ggml_graph_overhead_custom(max_tensor_count, false),
                                            nullptr, true}));
  ggml_cgraph* peer_graph = ggml_new_graph_custom(context.get(), max_tensor_count, false);
  const ggml_backend_ptr backend(ggml_backend_cpu_init());
  // Weights are outside the arena in both planners. Nothing is computed, so they need no memory.
  const ggml_backend_buffer_ptr weights(ggml_backend_alloc_buffer(backend.get(), 64));

  std::vector<ggml_tensor*> tensors(graph.size());
  uint64_t leaf_count = 0;
  for (const NodeId node : analysis.order) {
    const Op op = graph.get_node(node).op;
    const auto inputs = graph.get_inputs(node);
    ggml_tensor* tensor =
        translate_node(context.get(), op, graph.get_attributes(node),
                       to_ggml_shape(analysis.get_layout(node).shape),
                       inputs.empty() ? nullptr : tensors[to_index(inputs.front())],
                       inputs.empty() ? nullptr : tensors[to_index(inputs.back())]);
    tensors[to_index(node)] = tensor;
    if (op == Op::weights || op == Op::state) {
      tensor->buffer = weights.get();
      tensor->data = ggml_backend_buffer_get_base(weights.get());
    }
    leaf_count += inputs.empty() ? 1 : 0;
    // Node by node, since ggml recurses over whatever is new.
    if (!inputs.empty()) ggml_build_forward_expand(peer_graph, tensor);
  }

  // ggml reserves 21 KB of address space per unit of graph size. This is the smallest size that
  // gives its hash table two million entries.
  constexpr size_t kLargestGraphSize = 1'048'584;
  ggml_backend_t backends[] = {backend.get()};
  const ggml_backend_sched_ptr scheduler(ggml_backend_sched_new(
      backends, nullptr, 1, std::min(max_tensor_count, kLargestGraphSize), false, false));
  const Stopwatch stopwatch;
  if (!ggml_backend_sched_reserve(scheduler.get(), peer_graph)) {
    fail(ErrorCode::out_of_memory, "ggml could not reserve the graph");
  }
  return {stopwatch.get_elapsed(),
          leaf_count + static_cast<uint64_t>(ggml_graph_n_nodes(peer_graph))};
}

}  // namespace temper::bench
