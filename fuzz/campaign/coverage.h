// What a campaign has checked: by op, type and size class for every target, and by kernel, device
// and precision for a target that names its kernels.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <string>

#include "fuzz/check/result.h"
#include "runtime/base/units.h"
#include "runtime/formats/strict_json.h"

namespace temper::fuzz {

// The device name for all capabilities that no real GPU has. The generator produces thousands.
inline constexpr const char* kFictionalDevice = "sim:other";

struct Coverage {
  struct Cell {
    std::string kernel;
    std::string device;  // "cpu", "sim:8.6", or "cuda:8.6" for a real GPU.
    Precision precision = Precision::ieee;
    std::string family;  // Distinguishes kernels that share a name. May be empty.

    std::strong_ordering operator<=>(const Cell&) const = default;
  };

  struct OpCell {
    std::string op;
    std::string type;
    SizeClass size_class = SizeClass::tiny;

    std::strong_ordering operator<=>(const OpCell&) const = default;
  };

  struct CellStats {
    uint64_t case_count = 0;
    double error_ratio = 0;  // The maximum over the cases.
    Seconds first_reached = Seconds::max();
  };

  // A histogram of cases by their maximum error-to-bound ratio. Bin 0 counts zero error, the last
  // bin ratios above 1/2, and each earlier bin half the ratio of the next; bin 1 has no lower
  // limit.
  static constexpr size_t kErrorBinCount = 13;
  using ErrorBins = std::array<uint64_t, kErrorBinCount>;

  // Counts one case for `use`. `now` is the campaign's elapsed time.
  void record_kernel_use(const KernelUse& use, RigKind rig_kind, Seconds now);
  // Counts one case for `checked_op`.
  void record_checked_op(const CheckedOp& checked_op);
  void merge(const Coverage& other);

  std::map<OpCell, uint64_t> op_case_counts;
  std::map<Cell, CellStats> cells;
  std::map<std::string, ErrorBins> errors_by_kernel;
};

// Returns the kernel's name, with its family if it has one: "portable (rope)".
std::string get_kernel_label(const Coverage::Cell& cell);

JsonObjectText to_json(const Coverage::Cell& cell);
JsonObjectText to_json(const Coverage& coverage);
Coverage read_coverage(const JsonValue& value);

}  // namespace temper::fuzz
