#include <algorithm>

#include "fuzz/case/case_file.h"
#include "fuzz/targets/content_hash.h"
#include "fuzz/targets/supervisor.h"
#include "fuzz/targets/target.h"

namespace temper::fuzz {
namespace {

class ProgramTarget final : public Target {
 public:
  ProgramTarget(std::vector<std::string> command, const ResourceLimits& limits)
      : supervisor_(std::move(command)), limits_(limits) {}

  TargetInfo get_info() override {
    TargetInfo info = Target::get_info();
    info.version = TEMPER_VERSION;
    info.content_hash = compute_content_hash("", {supervisor_.get_command().front()});
    return info;
  }

  Result run(const Case& test_case, const std::stop_token& stop) override {
    std::string request = format_case(test_case);
    std::ranges::replace(request, '\n', ' ');
    Result result;
    try {
      result = parse_response(supervisor_.send_request(std::move(request), limits_, stop));
    } catch (const Failure& failure) {
      result = failure.result;
    }
    if (!result.outcome) result.node_count = test_case.get_node_count();
    // Restart the worker, so that a lost GPU or heap corruption is not attributed to the next case.
    const bool is_gpu_lost = result.outcome == Outcome{ErrorCode::device_lost} &&
                             test_case.rig.kind != RigKind::simulated;
    if (result.is_finding() || is_gpu_lost) supervisor_.stop_program();
    return result;
  }

 private:
  Result parse_response(std::string_view response) {
    try {
      Result result = parse_result(response);
      result.log = supervisor_.take_log();
      return result;
    } catch (const Error& error) {
      throw supervisor_.reject_response(error.what());
    }
  }

  Supervisor supervisor_;
  ResourceLimits limits_;
};

}  // namespace

std::unique_ptr<Target> open_program_target(std::vector<std::string> command,
                                            const ResourceLimits& limits) {
  return std::make_unique<ProgramTarget>(std::move(command), limits);
}

}  // namespace temper::fuzz
