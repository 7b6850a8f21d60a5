// The main loop of a runner process, which serves one model.
#pragma once

#include <functional>

#include "runtime/engine/speculation/options.h"
#include "runtime/rig/rig.h"
#include "runtime/server/net/socket.h"
#include "runtime/store/model_store.h"

namespace temper::server {

struct RunnerSpeculation {
  int64_t logit_row_count = kSpeculationRowCount;  // 1 disables speculation.
  // May be unset, and may return nullopt. A model that the result cannot draft for runs without it.
  std::function<std::optional<ModelFile>()> open_draft_file;
};

// Serves protocol.h on `socket` until the server closes it. An error that is not limited to one job
// is sent as Fatal, and ends the loop.
void run_runner(const Socket& socket, const ModelStore& store, const std::function<Rig()>& open_rig,
                const RunnerSpeculation& speculation = {});

}  // namespace temper::server
