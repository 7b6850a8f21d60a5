// Prints the progress of `pull` and `create`, as a status line or as JSON lines.
#pragma once

#include <fmt/core.h>

#include "cli/activity.h"
#include "runtime/base/status_line.h"
#include "runtime/base/units.h"
#include "runtime/formats/printable.h"
#include "runtime/store/model_store.h"

namespace temper::cli {

class ProgressDisplay {
 public:
  explicit ProgressDisplay(bool as_json) : as_json_(as_json) {}

  void operator()(const Progress& progress) {
    if (as_json_) return print_result(to_json(progress) + '\n');
    std::string line = make_printable(progress.status);
    if (progress.total > 0) {
      line += fmt::format(": {}% of {}", progress.completed * 100 / progress.total,
                          format_bytes(progress.total));
    }
    progress.completed < progress.total ? status_line_.show(line) : status_line_.finish(line);
  }

 private:
  bool as_json_;
  StatusLine status_line_;
};

}  // namespace temper::cli
