// A target is anything that runs a case. Campaigns, replay and the reducer use only this interface.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "fuzz/case/case.h"
#include "fuzz/check/result.h"
#include "runtime/base/units.h"

namespace temper::fuzz {

struct GeneratorOptions;

// Maps file names to contents.
using FileContents = std::map<std::string, std::string>;

// Identifies a target, and lists what it declares.
struct TargetInfo {
  std::string name;  // "temper", or the name in an external target's description.
  std::string version;
  // Changes with the target's description or code. See content_hash.h for the files that count.
  std::string content_hash;
  std::vector<Op> ops;
  std::vector<ElementType> types;
};

// Used only by the thread that opened it. A target that supports every case needs to implement only
// run().
class Target {
 public:
  virtual ~Target() = default;

  // Runs `test_case`. Crashes and hangs are reported in the result. Throws `cancelled` if `stop`
  // fires.
  virtual Result run(const Case& test_case, const std::stop_token& stop) = 0;

  // Reads and hashes the target's files. The default has the name "temper", and every op and type.
  virtual TargetInfo get_info();
  // Restricts `generator` to cases that the target supports. Throws `unsupported` if the target
  // declares an op that cannot be generated.
  virtual void restrict_generator(GeneratorOptions& /*generator*/) {}
  // Returns the time that a campaign should spend reducing one failure.
  virtual Seconds get_reduction_budget() const { return Seconds{8}; }
  // By default an external program restarts after each mismatch, so that heap corruption is not
  // attributed to the next case. The reducer turns that off while it searches.
  virtual void set_restart_after_mismatch(bool /*should_restart*/) {}
  // Returns files that reproduce `failure` without Temper. It may run `test_case` again.
  virtual FileContents export_failure(const Case& /*test_case*/, const Result& /*failure*/,
                                      const std::stop_token& /*stop*/) {
    return {};
  }
};

using TargetFactory = std::function<std::unique_ptr<Target>()>;

// Per case. Exceeding `timeout` is a `hang`; exceeding `memory_limit` resident bytes is a `crash`.
struct ResourceLimits {
  Seconds timeout;
  uint64_t memory_limit;
};

// Returns a target that runs `command`, which reads cases from stdin and writes results to stdout,
// one JSON line each. The program starts on demand, restarts after a crash, and never outlives the
// target.
std::unique_ptr<Target> open_program_target(std::vector<std::string> command,
                                            const ResourceLimits& limits);

}  // namespace temper::fuzz
