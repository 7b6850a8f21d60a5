// The mixture-of-experts feed-forward block: a router selects a few experts for each token, and
// their outputs are summed with the router's weights.
#pragma once

#include "runtime/model/architectures/architecture.h"
#include "runtime/model/hyperparameters.h"

namespace temper {

// Replaces the dense feed-forward roles of `architecture` by a router, which Hugging Face names
// `router_name`, and by the gate, up and down matrices of all experts.
void add_expert_roles(Architecture& architecture, std::string_view router_name,
                      Presence bias = Presence::absent);

// Reads the expert counts. The two defaults are those of the architecture's config.json.
ExpertConfig read_expert_counts(const Hyperparameters& hyperparameters, int64_t default_count,
                                int64_t default_used_count);

// Rewrites the experts of a Hugging Face layer, which are stored one by one or with the gate and
// up matrices concatenated, to the roles of add_expert_roles().
void stack_experts(UnboundTensors& tensors, const ModelConfig& config);

// Takes a normalized `input` and returns the value to add to the residual stream.
NodeId build_experts(ModelGraphBuilder& builder, NodeId input);

}  // namespace temper
