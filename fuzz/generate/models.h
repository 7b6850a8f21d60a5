// Generates cases that load and run complete tiny models.
#pragma once

#include "fuzz/case/case.h"
#include "runtime/base/random.h"

namespace temper::fuzz {

bool is_encoder(const ModelCase& model);

// Returns a model of any architecture and format, to be verified layer by layer or with a
// corruption that must be detected.
ModelCase draw_model(Random& random);

// Returns a decoder with small limits, and requests that share prefixes, roll back, overflow the
// context and are cancelled.
ModelCase draw_served_model(Random& random);

// Changes the load options or the requests of `model`.
void mutate_model(Random& random, ModelCase& model);

}  // namespace temper::fuzz
