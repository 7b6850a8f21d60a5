// Checks the batching and the pooling of embeddings.
#pragma once

#include "fuzz/check/model_fixture.h"
#include "runtime/model/model.h"

namespace temper::fuzz {

// Embeds the case's number of random texts at once. Throws Failure unless each embedding is the
// pooled hidden states that `model`, which must be batch invariant, gives for that text alone.
void check_embeddings(const ModelFixture& fixture, Model& model);

}  // namespace temper::fuzz
