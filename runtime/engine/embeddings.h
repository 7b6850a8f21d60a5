// Computes embedding vectors from tokenized texts.
#pragma once

#include <span>
#include <vector>

#include "runtime/engine/embedding_input.h"
#include "runtime/model/model.h"

namespace temper {

// Returns one embedding for each of `texts`: its final hidden states, pooled by
// ModelConfig::embedding. Batches as many texts as the model's sequence count and batch size allow,
// and clears the sequences that it uses.
std::vector<Embedding> embed(Model& model, std::span<const std::vector<Token>> texts);
// As above, but uses only `sequences`, which must not be empty.
std::vector<Embedding> embed(Model& model, std::span<const std::vector<Token>> texts,
                             std::span<const size_t> sequences);

// Returns one embedding for each of `inputs`, which come from make_embedding_input() and may be of
// any length.
std::vector<Embedding> embed(Model& model, std::span<const EmbeddingInput> inputs);

// Scales `embedding` to unit L2 norm. A zero vector is left unchanged.
void normalize(Embedding& embedding);

}  // namespace temper
