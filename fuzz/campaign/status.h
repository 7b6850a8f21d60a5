// The verdict of a campaign, and its status as text and as JSON.
#pragma once

#include <string>
#include <vector>

#include "fuzz/campaign/baseline.h"
#include "fuzz/campaign/record.h"

namespace temper::fuzz {

FindingStatuses classify_findings(const Record& record);

// Returns one sentence for each reason why `record` is not a success even without a new finding: it
// did not finish, it checked nothing or too little, or a required suite completed no round.
std::vector<std::string> list_shortfalls(const Record& record);

// Returns whether the campaign has no new finding and no shortfall.
bool is_success(const Record& record);

// Returns the names of the suites of `record` that had work and completed no round.
std::vector<std::string> list_suites_without_round(const Record& record);

// What the target declares, and no generated case checked.
struct UncheckedDeclarations {
  std::vector<std::string> ops;
  std::vector<std::string> types;
};
UncheckedDeclarations find_unchecked_declarations(const TargetRecord& target,
                                                  const Summary& summary);

// Returns the lines that describe the work of `record`, and what it left unchecked.
std::string describe_work(const Record& record);

// Returns one line without a newline: "0:04:07 of 8:00:00: 612,004 cases, 2,477 a second, no
// findings".
std::string format_progress_line(const Record& record);

// Returns the heartbeat, which is also the last line of `--json`. It includes the current time and
// the process id.
std::string format_status_json(const Record& record);

// Returns the text that is printed when a campaign ends. `directory` has its record, or is empty if
// that was not written.
std::string format_final_summary(const Record& record, const std::string& directory);

}  // namespace temper::fuzz
