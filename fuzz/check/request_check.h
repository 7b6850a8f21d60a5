// Replays a case's requests on an engine, and checks what a client would observe.
#pragma once

#include "fuzz/check/batch_invariance.h"
#include "fuzz/check/model_fixture.h"
#include "runtime/model/model.h"

namespace temper::fuzz {

// Returns the logits of each request that generated a token. Throws Failure, or the Error that
// finished a request if it was unexpected or a GPU was lost.
std::vector<RecordedRows> check_requests(ModelFixture& fixture, Model& model,
                                         const Tokenizer& tokenizer);

}  // namespace temper::fuzz
