// The flags of speculative decoding.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/activity.h"
#include "cli/command.h"
#include "runtime/engine/open_model.h"
#include "runtime/engine/speculation/draft_model.h"
#include "runtime/engine/speculation/options.h"
#include "runtime/rig/rig.h"

namespace temper::cli {

// The getters throw `invalid_argument` if both flags were given.
class SpeculationFlags {
 public:
  // Declares the flags on `command`, which keeps pointers into this object.
  void add_to(Command& command) {
    command.add_option("--draft", draft_,
                       "A smaller MODEL with the same vocabulary, for speculative decoding");
    command.add_flag("--no-speculation", is_disabled_, "Decode one token in each pass");
  }

  bool is_enabled() const {
    if (is_disabled_ && draft_) {
      fail(ErrorCode::invalid_argument, "--draft has no effect with --no-speculation");
    }
    return !is_disabled_;
  }
  // Returns the value for ModelOptions::logit_row_count.
  int64_t get_logit_row_count() const { return is_enabled() ? kSpeculationRowCount : 1; }

  std::optional<ModelFile> open_draft_file() const {
    return is_enabled() && draft_ ? std::optional(open_model(*draft_)) : std::nullopt;
  }

  // Loads the draft model for `target`, which was loaded from `target_file` with `options`. Returns
  // null without --draft.
  std::unique_ptr<DraftModel> load_draft_model(const ModelFile& target_file, const Model& target,
                                               const Rig& rig, ModelOptions options) const {
    const std::optional<ModelFile> file = open_draft_file();
    if (!file) return nullptr;
    const Activity activity("loading the draft model");
    options.context_length = target.get_limits().context_length;
    return std::make_unique<DraftModel>(*file, target_file, rig.devices(), options);
  }

  // Appends the flags as they were given to `arguments`.
  void append_to(std::vector<std::string>& arguments) const {
    if (!is_enabled()) arguments.emplace_back("--no-speculation");
    if (draft_) arguments.push_back("--draft=" + *draft_);
  }

 private:
  std::optional<std::string> draft_;
  bool is_disabled_ = false;
};

}  // namespace temper::cli
