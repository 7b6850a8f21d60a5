// A self-test that proves that failures are reported, before a campaign claims "no findings".
#pragma once

#include <stop_token>
#include <string>

#include "fuzz/campaign/campaign.h"

namespace temper::fuzz {

// Produces a wrong value, a crash and a hang, and passes a failing case through `target`, the
// reducer, the finding directory and the archive reader. It needs no test switch: the case expects
// an impossible outcome. Throws `internal`, naming the failure that was not reported. Leaves no
// files.
void run_canary(const Campaign& campaign, Target& target, const std::stop_token& stop);

}  // namespace temper::fuzz
