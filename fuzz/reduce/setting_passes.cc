// Reduction passes over everything in a case except its nodes.

#include "fuzz/reduce/search.h"

namespace temper::fuzz {
namespace {

// A failure on a far-future capability usually reproduces on this one.
constexpr gpu::Capability kFirstFutureCapability{13, 0};

void simplify_rig(Search& search) {
  if (search.try_change([](Case& candidate) { candidate.rig = {}; })) return;
  const RigSpec original = search.get_best_case().rig;
  for (GpuGroup group : original.gpu_groups) {
    group.count = 1;
    if (search.try_change_with_earlier_faults(
            [&](Case& candidate) { candidate.rig.gpu_groups = {group}; }))
      break;
  }
  for (size_t group = search.get_best_case().rig.gpu_groups.size(); group-- > 0;) {
    const auto drop_group = [&](Case& candidate) {
      candidate.rig.gpu_groups.erase(candidate.rig.gpu_groups.begin() +
                                     static_cast<ptrdiff_t>(group));
    };
    if (search.get_best_case().rig.gpu_groups.size() > 1 && search.try_change(drop_group)) continue;
    search.try_change([&](Case& candidate) { candidate.rig.gpu_groups[group].memory.reset(); });
    if (gpu::parse_capability(search.get_best_case().rig.gpu_groups[group].device) >
        kFirstFutureCapability) {
      search.try_change([&](Case& candidate) {
        candidate.rig.gpu_groups[group].device = to_string(kFirstFutureCapability);
      });
    }
    search.minimize_number(1, search.get_best_case().rig.gpu_groups[group].count,
                           [&](Case& candidate, uint64_t count) {
                             candidate.rig.gpu_groups[group].count = static_cast<uint32_t>(count);
                           });
  }
}

void simplify_faults(Search& search) {
  if (search.try_change([](Case& candidate) { candidate.faults = {}; })) return;
  search.try_change([](Case& candidate) { candidate.faults.corrupt_peer_copies = false; });
  using Properties = gpu::PropertyOverrides;
  for (const auto property : {&Properties::shared_memory, &Properties::multiprocessor_count,
                              &Properties::warp_size, &Properties::threads_per_block}) {
    search.try_change([&](Case& candidate) { (candidate.faults.properties.*property).reset(); });
  }
  for (const NumberedFault& fault : kNumberedFaults) {
    search.try_change([&](Case& candidate) { (candidate.faults.*fault.call_index).reset(); });
    search.minimize_number(
        0, (search.get_best_case().faults.*fault.call_index).value_or(0),
        [&](Case& candidate, uint64_t number) { candidate.faults.*fault.call_index = number; });
  }
}

}  // namespace

void drop_graphs(Search& search) {
  for (size_t graph = search.get_best_case().graphs.size();
       graph-- > 0 && search.get_best_case().graphs.size() > 1;) {
    search.try_change_with_earlier_faults([&](Case& candidate) {
      candidate.graphs.erase(candidate.graphs.begin() + static_cast<ptrdiff_t>(graph));
    });
  }
}

void simplify_settings(Search& search) {
  simplify_faults(search);
  search.try_change([](Case& candidate) { candidate.thread_count = 1; });
  search.minimize_number(1, search.get_best_case().thread_count,
                         [](Case& candidate, uint64_t count) { candidate.thread_count = count; });
  search.try_change([](Case& candidate) {
    for (CaseGraph& graph : candidate.graphs) graph.rerun_milliseconds = 0;
  });
  // A larger sample keeps finding the wrong values as the shapes change.
  search.try_change([](Case& candidate) { candidate.check_budget = kDefaultCheckBudget; });
  search.try_change([](Case& candidate) { candidate.max_instruction_set.reset(); });
  search.try_change([](Case& candidate) { candidate.packed_row_count.reset(); });
  search.try_change([](Case& candidate) { candidate.threshold_divisor = 1; });
  search.try_change([](Case& candidate) { candidate.stream_order_seed.reset(); });
  search.try_change([](Case& candidate) { candidate.compiled_capability.reset(); });
  search.try_change([](Case& candidate) { candidate.f32_default.reset(); });
  search.try_change([](Case& candidate) { candidate.limits = {}; });
  search.minimize_number(
      0, search.get_best_case().reserved_node_count,
      [](Case& candidate, uint64_t node_count) { candidate.reserved_node_count = node_count; });
  simplify_rig(search);
}

}  // namespace temper::fuzz
