#include "fuzz/generate/generate.h"

#include <algorithm>

#include "fuzz/case/adjacency_list.h"
#include "fuzz/generate/fusion_patterns.h"
#include "fuzz/generate/huge.h"
#include "fuzz/generate/layer_patterns.h"
#include "fuzz/generate/malformed.h"
#include "fuzz/generate/model_variations.h"
#include "fuzz/generate/models.h"
#include "fuzz/generate/near_duplicates.h"
#include "fuzz/generate/production_graphs.h"
#include "fuzz/generate/production_models.h"
#include "fuzz/generate/rigs.h"
#include "fuzz/generate/rules.h"
#include "fuzz/generate/support.h"
#include "fuzz/generate/text_cases.h"
#include "fuzz/generate/tile_graphs.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/graph/device.h"

namespace temper::fuzz {
namespace {

constexpr Op kDotOps[] = {Op::dot};
constexpr Op kDispatchedOps[] = {Op::dot,     Op::linear, Op::attention,
                                 Op::softmax, Op::cast,   Op::indexed_linear,
                                 Op::sum,     Op::top_k,  Op::dense_attention};
constexpr Op kLayerOps[] = {Op::rms_norm, Op::layer_norm,  Op::rope,      Op::gather,
                            Op::linear,   Op::cache_write, Op::attention, Op::indexed_linear};

constexpr Profile kProfiles[] = {
    {.name = "mixed",
     .huge_graph_probability = 0.007,
     .malformed_probability = 0.08,
     .fault_probability = 0.1,
     .fusion_probability = 0.2,
     .model_probability = 0.006,
     .request_probability = 0.006,
     .component_probability = 0.08,
     .tile_probability = 0.08,
     .production_probability = 0.04,
     .min_production_seconds = 0.002,
     .max_production_seconds = 0.26},
    {.name = "dots", .gpu_probability = 0.75, .focus_ops = kDotOps},
    {.name = "capabilities", .gpu_probability = 1, .focus_ops = kDispatchedOps},
    {.name = "layers", .focus_ops = kLayerOps},
    {.name = "fusion", .fusion_probability = 1},
    {.name = "huge",
     .huge_graph_probability = 1,
     .fault_probability = 0.1,
     .sequence_probability = 0.2,
     .max_huge_node_count = 300'000},
    {.name = "malformed", .malformed_probability = 1, .sequence_probability = 0.3},
    {.name = "faults",
     .gpu_probability = 0.85,
     .fault_probability = 1,
     .sequence_probability = 0.3},
    {.name = "sequences",
     .gpu_probability = 0.7,
     .huge_graph_probability = 0.01,
     .malformed_probability = 0.15,
     .fault_probability = 0.15,
     .sequence_probability = 1},
    {.name = "models", .fault_probability = 0.1, .model_probability = 1},
    {.name = "requests", .fault_probability = 0.2, .request_probability = 1},
    {.name = "tiles", .gpu_probability = 1, .tile_probability = 1},
    {.name = "components", .component_probability = 1},
    {.name = "production",
     .production_probability = 1,
     .min_production_seconds = 0.03,
     .max_production_seconds = 2},
};

constexpr Outcome kLimitExceeded{ErrorCode::limit_exceeded};

double sum_node_bytes(const CaseGraph& graph) {
  double bytes = 0;
  for (const auto& type : infer_types(graph.nodes, AdjacencyList(graph.nodes)))
    bytes += type ? static_cast<double>(type->get_size_bytes()) : 0;
  return bytes;
}

class Generator {
 public:
  Generator(uint64_t seed, const GeneratorOptions& options)
      : random_(seed, "case"),
        options_(options),
        profile_(options.profile),
        features_(options.supported) {
    features_.disable_randomly(random_, kLastFeature, pick_one(random_, {0.5, 0.8, 1.0}));
    // Types that other ops require stay enabled, or those ops would rarely be generated.
    features_.disable_randomly(
        random_, ElementType::q8_activation, pick_one(random_, {0.5, 1.0}),
        {ElementType::i32, ElementType::boolean, ElementType::q8_activation});
    if (!profile_.focus_ops.empty()) return;
    Features with_fewer_ops = features_;
    with_fewer_ops.disable_randomly(random_, kLastOp, pick_one(random_, {0.3, 0.6, 1.0}),
                                    {Op::weights, Op::cast});
    if (can_generate_any_op(with_fewer_ops)) features_ = with_fewer_ops;
  }

  Case draw_case() && {
    if (draw_profile_choice(Feature::production_sizes, profile_.production_probability) &&
        try_draw_production_case()) {
      return std::move(test_case_);
    }
    const bool has_gpus = !options_.rig || options_.rig->kind != RigKind::cpu;
    if (has_gpus && draw_profile_choice(Feature::gpu_thresholds, profile_.tile_probability) &&
        can_draw_tile_graph(options_.supported)) {
      draw_tile_case();
      return std::move(test_case_);
    }
    if (draw_profile_choice(Feature::models, profile_.component_probability)) {
      draw_component_case();
      return std::move(test_case_);
    }
    draw_hardware(profile_.gpu_probability);
    if (draw_profile_choice(Feature::models, profile_.model_probability))
      return finish_model_case(draw_model(random_));
    if (draw_profile_choice(Feature::models, profile_.request_probability))
      return finish_model_case(draw_served_model(random_));
    if (random_.next_bool(0.2)) {
      test_case_.f32_default =
          pick_one(random_, {Precision::ieee, Precision::tf32, Precision::tf32x3});
    }
    test_case_.graphs = {draw_graph()};
    if (draw_profile_choice(Feature::sequences, profile_.sequence_probability)) {
      for (int64_t extra_graph_count = draw_log_uniform(random_, 1, 5); extra_graph_count > 0;
           --extra_graph_count) {
        test_case_.graphs.push_back(random_.next_bool(0.5) ? draw_graph()
                                                           : draw_near_duplicate_graph());
      }
    }
    draw_reserve_and_limits();
    if (draw_profile_choice(Feature::faults, profile_.fault_probability)) {
      draw_fault(random_, test_case_);
      if (random_.next_bool(0.2)) draw_fault(random_, test_case_);
    }
    for (CaseGraph& graph : test_case_.graphs) permit_resource_errors(test_case_, graph);
    return std::move(test_case_);
  }

 private:
  // Returns true with `probability` if the target supports `feature`. The profile decides these
  // choices, so the per-case random disabling does not apply.
  bool draw_profile_choice(Feature feature, double probability) {
    return options_.supported.has(feature) && random_.next_bool(probability);
  }

  Case finish_model_case(ModelCase model) {
    // A pass of one layer takes milliseconds on a simulated GPU, so long traces are rarer there.
    if (test_case_.rig.kind == RigKind::simulated && random_.next_bool(0.75))
      shorten_model_case(model);
    if (random_.next_bool(0.5)) draw_model_files(random_, model);
    draw_request_sampling(random_, model);
    test_case_.model = std::move(model);
    test_case_.graphs.front().seed = random_.next_below(1'000'000);
    if (features_.has(Feature::threads) && random_.next_bool(0.1)) test_case_.thread_count = 3;
    if (draw_profile_choice(Feature::faults, profile_.fault_probability))
      draw_fault(random_, test_case_);
    permit_resource_errors(test_case_, test_case_.graphs.front());
    return std::move(test_case_);
  }

  void draw_component_case() {
    constexpr double kBudget = 400'000;
    if (options_.rig) test_case_.rig = *options_.rig;
    test_case_.graphs.front().seed = random_.next_below(1'000'000);
    const uint64_t kind = random_.next_below(6);
    if (kind < 3) {
      test_case_.sampler = draw_sampler_case(random_, kBudget);
    } else if (kind < 5) {
      test_case_.tokenizer = draw_tokenizer_case(random_, kBudget);
    } else {
      test_case_.model = draw_model_file_case(random_);
      permit_resource_errors(test_case_, test_case_.graphs.front());
    }
  }

  void draw_tile_case() {
    features_ = options_.supported;
    features_.disable(Feature::tight_memory);
    draw_hardware(1);
    if (!options_.rig) select_recent_gpu();
    test_case_.threshold_divisor = pick_one<uint64_t>(random_, {1, 8, 8, 32, 512});
    test_case_.graphs = {
        {.nodes = draw_tile_graph(random_, features_), .seed = random_.next_below(1'000'000)}};
    permit_resource_errors(test_case_, test_case_.graphs.front());
  }

  // Large models run on recent GPUs, whose kernels have the most size thresholds.
  void select_recent_gpu() {
    const auto capability = pick_one<gpu::Capability>(
        random_, {{7, 5}, {8, 0}, {8, 6}, {9, 0}, {9, 0}, {10, 0}, {12, 0}});
    test_case_.rig.gpu_groups.front().device =
        to_string(std::max(capability, features_.min_capability));
    test_case_.compiled_capability.reset();
  }

  // Returns nanoseconds. A budget is half as likely as one of half its size, so each size gets an
  // equal share of a campaign's time.
  double draw_production_budget(double min_scale) {
    double seconds = profile_.min_production_seconds * min_scale;
    while (2 * seconds <= profile_.max_production_seconds && random_.next_bool(0.5)) seconds *= 2;
    return 1e9 * seconds;
  }

  // Returns false if the target supports no op that has a rule for large tensors, or the graph is
  // too large.
  bool try_draw_production_case() {
    // Each case tests one component, so there is nothing to gain from disabling features.
    features_ = options_.supported;
    features_.disable(Feature::tight_memory);
    const uint64_t kind = features_.has(Feature::models) ? random_.next_below(24) : 24;
    test_case_.graphs.front().seed = random_.next_below(1'000'000);
    if (kind < 4) {
      if (options_.rig) test_case_.rig = *options_.rig;
      if (kind < 2) test_case_.sampler = draw_sampler_case(random_, draw_production_budget(2));
      if (kind >= 2) test_case_.tokenizer = draw_tokenizer_case(random_, draw_production_budget(4));
      return true;
    }
    const bool is_model = kind < 8;
    draw_production_hardware(is_model);
    // A smaller budget would give no more than an ordinary case has.
    const double budget =
        draw_production_budget((is_model ? 4 : 1) * (test_case_.rig.kind == RigKind::cpu ? 1 : 4));
    if (is_model) {
      test_case_.model = draw_production_model(random_, test_case_, budget);
    } else {
      test_case_.graphs = {draw_production_graph(random_, features_, test_case_, budget)};
      test_case_.check_budget =
          static_cast<uint64_t>(budget / (test_case_.rig.kind == RigKind::cpu ? 4 : 8));
    }
    permit_resource_errors(test_case_, test_case_.graphs.front());
    const CaseGraph& graph = test_case_.graphs.front();
    if (is_model || graph.is_plan_only) return true;
    // A real extent may exceed the budget, but not the memory that the profile's longest case has.
    constexpr double kBytesPerSecond = 5e8;
    return !graph.nodes.empty() &&
           sum_node_bytes(graph) <= kBytesPerSecond * profile_.max_production_seconds;
  }

  void draw_production_hardware(bool is_model) {
    // A simulated GPU affords a much smaller model.
    const double gpu_probability =
        profile_.gpu_probability < 1 ? profile_.gpu_probability * (is_model ? 0.15 : 0.9) : 1;
    draw_hardware(gpu_probability);
    test_case_.threshold_divisor = 1;
    if (!options_.rig && test_case_.rig.kind == RigKind::simulated && random_.next_bool(0.5)) {
      select_recent_gpu();
    }
    if (features_.has(Feature::threads) && test_case_.rig.kind == RigKind::cpu &&
        random_.next_bool(0.4)) {
      test_case_.thread_count =
          static_cast<uint64_t>(random_.next_bool(0.5) ? pick_one(random_, {4, 8, 16, 32, 64})
                                                       : draw_log_uniform(random_, 2, 64));
    }
  }

  void draw_hardware(double gpu_probability) {
    if (options_.rig) {
      test_case_.rig = *options_.rig;
    } else if (draw_profile_choice(Feature::gpus, gpu_probability)) {
      test_case_.rig = draw_simulated_rig(random_, features_);
    }
    draw_gpu_quirks(random_, features_, test_case_);
    if (features_.has(Feature::threads) && random_.next_bool(0.3)) {
      using enum InstructionSet;
      test_case_.max_instruction_set = pick_one(random_, {portable, portable, avx2, avx512});
    }
    if (features_.has(Feature::threads) && random_.next_bool(0.3)) {
      test_case_.packed_row_count =
          pick_one<uint64_t>(random_, {0, 0, kCpuPackingRowCount, 3 * kCpuPackingRowCount});
    }
  }

  // Returns the value budget per tensor. Small tensors find most defects fastest. The rare large
  // ones cross kernel selection thresholds and the limit of 65,535 blocks per grid axis.
  int64_t draw_tensor_size() {
    const double sample = random_.next_unit();
    if (sample < (test_case_.rig.kind == RigKind::simulated ? 0.002 : 0.008)) return 70'000;
    if (sample < 0.03) return draw_log_uniform(random_, 512, 8192);
    return draw_log_uniform(random_, 8, profile_.focus_ops.empty() ? 255 : 1023);
  }

  std::vector<CaseNode> draw_nodes(int64_t size) {
    // A simulated GPU is about a hundred times slower than its host CPU.
    const bool is_simulated = test_case_.rig.kind == RigKind::simulated;
    const WorkLimits limits{.long_matmul_work = is_simulated ? 1 << 18 : 1 << 24,
                            .long_range_length = is_simulated ? 1 << 13 : 1 << 17};
    GraphBuilder builder(random_, features_, size, size >= 32 ? limits : WorkLimits{});
    const bool is_large = size >= 512;
    const int64_t drawn_count = is_large || random_.next_bool(0.5) ? random_.next_in_range(2, 6)
                                                                   : random_.next_in_range(5, 18);
    const size_t count = std::min(static_cast<size_t>(drawn_count), options_.node_count_limit);
    std::vector<Op> focus = list_computing_ops(features_);
    std::erase_if(focus, [&](Op op) { return std::ranges::count(profile_.focus_ops, op) == 0; });
    while (!focus.empty() && builder.get_nodes().size() < count) {
      add_node(builder, random_.choose(focus));
      if (random_.next_bool(0.3)) add_nodes(builder, builder.get_nodes().size() + 1);
    }
    add_nodes(builder, count);
    // A graph of leaves alone has no value to check.
    const auto is_leaf = [](const CaseNode& node) { return node.inputs.empty(); };
    if (std::ranges::all_of(builder.get_nodes(), is_leaf) && can_generate_any_op(features_)) {
      add_node(builder, random_.choose(list_computing_ops(features_)));
    }
    if ((is_large || builder.has_long_matmul()) && features_.has(Feature::threads) &&
        random_.next_bool(0.5)) {
      test_case_.thread_count = static_cast<uint64_t>(random_.next_in_range(2, 5));
    }
    return std::move(builder.get_nodes());
  }

  std::vector<CaseNode> draw_layer_nodes() {
    if (features_.has(Feature::threads) && random_.next_bool(0.2)) test_case_.thread_count = 3;
    // A layer needs most of the ops, so they are not disabled at random.
    return draw_layer_pattern(random_, random_.next_bool(0.8) ? options_.supported : features_);
  }

  CaseGraph draw_graph() {
    CaseGraph graph{.seed = random_.next_below(1'000'000)};
    const bool is_malformed =
        draw_profile_choice(Feature::malformed_graphs, profile_.malformed_probability);
    const bool is_perturbed = is_malformed && random_.next_bool(0.4);
    if (is_perturbed) {
      // An unconstrained change can multiply the sizes of two tensors.
      graph.nodes = draw_nodes(16);
    } else if (draw_profile_choice(Feature::huge_graphs, profile_.huge_graph_probability)) {
      graph.nodes = draw_huge_graph(random_, features_, profile_.max_huge_node_count);
    } else if (draw_profile_choice(Feature::fusion_patterns, profile_.fusion_probability)) {
      graph.nodes =
          random_.next_bool(0.3) ? draw_layer_nodes() : draw_fusion_pattern(random_, features_);
    }
    if (graph.nodes.empty()) graph.nodes = draw_nodes(draw_tensor_size());
    if (graph.nodes.size() <= 24 && options_.node_count_limit > 40 && random_.next_bool(0.1))
      append_near_duplicate(random_, features_, graph);
    if (features_.has(Feature::shuffled_nodes) && random_.next_bool(0.3))
      shuffle(random_, graph.nodes);
    if (is_malformed) (is_perturbed ? perturb_graph : add_graph_defect)(random_, graph);
    return graph;
  }

  // Returns an earlier graph with other data, and possibly one difference that the plan cache key
  // must cover.
  CaseGraph draw_near_duplicate_graph() {
    CaseGraph graph = test_case_.graphs[random_.next_below(test_case_.graphs.size())];
    ++graph.seed;
    if (graph.expect != std::vector{Outcome{}}) return graph;
    if (random_.next_bool(0.9)) change_one_detail(random_, features_, graph);
    return graph;
  }

  // Sets the reserve hint and the limits at, next to, or far from a graph's actual requirement.
  void draw_reserve_and_limits() {
    const uint64_t node_count =
        test_case_.graphs[random_.next_below(test_case_.graphs.size())].get_node_count();
    const auto draw_near_node_count = [&] {
      return std::max<uint64_t>(node_count + random_.next_below(3), 2) - 1;
    };
    if (random_.next_bool(node_count > 500 ? 0.7 : 0.3)) {
      test_case_.reserved_node_count =
          random_.next_bool(0.5) ? draw_near_node_count()
                                 : static_cast<uint64_t>(draw_log_uniform(random_, 1, 8192));
    }
    if (!features_.has(Feature::limits)) return;
    if (random_.next_bool(0.02)) test_case_.limits.nodes = draw_near_node_count();
    if (random_.next_bool(0.02))
      test_case_.limits.bytes = static_cast<uint64_t>(draw_log_uniform(random_, 1, 1 << 20));
  }

  Random random_;
  const GeneratorOptions& options_;
  const Profile& profile_;
  Features features_;
  Case test_case_;
};

}  // namespace

std::span<const Profile> get_profiles() { return kProfiles; }

std::string format_profile_names() {
  std::string names;
  for (const Profile& profile : kProfiles)
    names.append(names.empty() ? "" : ", ").append(profile.name);
  return names;
}

const Profile& find_profile(std::string_view name) {
  const auto* const profile = std::ranges::find(kProfiles, name, &Profile::name);
  if (profile == std::end(kProfiles)) {
    fail(ErrorCode::invalid_argument, "there is no profile '{}'; the profiles are {}", name,
         format_profile_names());
  }
  return *profile;
}

void permit_resource_errors(const Case& test_case, CaseGraph& graph) {
  if (graph.get_node_count() > test_case.limits.nodes) {
    std::erase(graph.expect, Outcome{});
    graph.permit_outcome(kLimitExceeded);
  }
  if (!graph.is_permitted(Outcome{})) return;
  if (test_case.limits.bytes != Limits{}.bytes) graph.permit_outcome(kLimitExceeded);
  // Other nodes fall back to the CPU when the GPUs are full.
  const auto requires_gpu = [](const CaseNode& node) {
    const bool is_persistent = node.op == get_name(Op::weights) || node.op == get_name(Op::state);
    return node.device > Pin::none || (is_persistent && node.device == Pin::none);
  };
  // Tracing a model allocates memory that the model has not reserved.
  const bool is_traced = test_case.model && test_case.model->verified_token_count > 0;
  if (has_small_gpu(test_case.rig) &&
      (is_traced || std::ranges::any_of(graph.nodes, requires_gpu))) {
    graph.permit_outcome({ErrorCode::out_of_memory});
  }
}

Case generate_case(uint64_t seed, const GeneratorOptions& options) {
  return Generator(seed, options).draw_case();
}

}  // namespace temper::fuzz
