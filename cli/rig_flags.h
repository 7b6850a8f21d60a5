// The flags of every command that opens devices.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/command.h"
#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/rig/rig.h"

namespace temper::cli {

inline constexpr const char* kDeterministicHelp =
    "On GPUs, give a token the same logits in any batch; prompts are slower";

// The getters throw `invalid_argument` for an invalid flag value.
class RigFlags {
 public:
  // Declares --rig, --threads and --f32 on `command`, which stores pointers to this object: do not
  // move it afterwards.
  void add_to(Command& command) {
    command.add_option(
        "--rig", rig_,
        "Devices: auto, cpu, cuda, cuda:0,1, sim:8x6.1@11GiB, sim:gtx1660,13.0, ...");
    command.add_option("--threads", thread_count_, "CPU threads; by default one for each core");
    command.add_option("--f32", f32_, "Precision of f32 dots that name none: ieee, tf32 or tf32x3");
  }

  // Declares --deterministic, for commands that run models.
  void add_deterministic_flag(Command& command) {
    command.add_flag("--deterministic", is_deterministic_, kDeterministicHelp);
  }

  // These two return nullopt if their flag was not given.
  std::optional<RigSpec> get_spec() const {
    return rig_ ? std::optional(parse_rig(*rig_)) : std::nullopt;
  }
  std::optional<Precision> get_f32_default() const {
    if (!f32_) return std::nullopt;
    const std::optional<Precision> precision = parse_precision(*f32_);
    if (!precision) {
      fail(ErrorCode::invalid_argument, "--f32 is '{}'; use ieee, tf32 or tf32x3", *f32_);
    }
    return precision;
  }

  RigOptions get_options() const {
    return {.thread_count = thread_count_, .is_deterministic = is_deterministic_};
  }

  // Opens the devices of --rig (default `auto`) and logs their notices.
  Rig open_devices() const {
    Rig rig = open_rig(get_spec().value_or(RigSpec{RigKind::automatic}), get_options());
    for (const std::string& notice : rig.get_notices()) log(LogLevel::info, "{}", notice);
    return rig;
  }

 private:
  std::optional<std::string> rig_;
  uint64_t thread_count_ = 0;
  std::optional<std::string> f32_;
  bool is_deterministic_ = false;
};

}  // namespace temper::cli
