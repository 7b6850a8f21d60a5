// The flags of every command that runs cases.
#pragma once

#include <string>

#include "cli/command.h"
#include "cli/rig_flags.h"
#include "fuzz/campaign/campaign.h"
#include "fuzz/targets/worker.h"

namespace temper::cli {

// The getters throw `invalid_argument` if a flag's value is invalid.
class CaseFlags {
 public:
  CaseFlags(Seconds timeout, std::string memory_limit)
      : timeout_(timeout), memory_limit_(std::move(memory_limit)) {}

  // Registers the flags with `command`, which keeps pointers into this object: do not move it
  // afterwards.
  void add_options_to(Command& command) {
    rig_.add_to(command);
    command.add_option(
        "--target", target_name_,
        "The runtime under test: temper; ggml, onnxruntime, torch or triton, each with an optional "
        "@VERSION; or a program's path");
    command.add_option("--timeout", timeout_, "Time limit per case; exceeding it is a hang");
    command.add_option("--memory", memory_limit_,
                       "Resident memory limit per case; exceeding it is a crash");
    command.add_flag("--json", is_json_, "Print one JSON object per line");
  }

  bool is_json() const { return is_json_; }
  const std::string& get_target_name() const { return target_name_; }
  fuzz::ResourceLimits get_resource_limits() const {
    return {timeout_, parse_bytes(memory_limit_)};
  }

  fuzz::TargetFactory make_target_factory(const std::string& dump_directory = "") const {
    return fuzz::find_target(target_name_, get_resource_limits(), dump_directory);
  }

  fuzz::Overrides get_overrides() const {
    // Validates the environment's precision now, so that an invalid value is a usage error and not
    // a finding.
    fuzz::read_default_precision();
    const size_t thread_count = rig_.get_options().thread_count;
    return {rig_.get_spec(), thread_count == 0 ? std::nullopt : std::optional(thread_count),
            rig_.get_f32_default()};
  }

  // Returns a campaign with the target, resource limits and overrides that these flags select.
  fuzz::Campaign make_campaign() const {
    return {.open_target = make_target_factory(),
            .limits = get_resource_limits(),
            .target = target_name_,
            .overrides = get_overrides()};
  }

 private:
  RigFlags rig_;
  std::string target_name_ = "temper";
  Seconds timeout_;
  std::string memory_limit_;
  bool is_json_ = false;
};

}  // namespace temper::cli
