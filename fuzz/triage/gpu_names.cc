#include "fuzz/triage/gpu_names.h"

#include <fmt/format.h>

#include <algorithm>

#include "fuzz/triage/regex.h"
#include "runtime/base/letter_case.h"
#include "runtime/rig/rig_spec.h"

namespace temper::fuzz {
namespace {

struct ProductRow {
  std::string_view capability;
  // A name in either letter case, or (*F) for none. In both names, a space is an optional
  // separator.
  std::string_view name;
  // A name that also occurs in digests and prose. It needs a brand before it, or word boundaries
  // and upper case.
  std::string_view short_name = "(*F)";
};

// Of two rows that match at one position, the earlier applies.
constexpr ProductRow kProducts[] = {
    {"12.1", "DGX Spark", "GB10"},
    {"12.0", R"(RTX (?:PRO \d\d00D?|\d\d00 (?:\w{0,11} )?(?:PRO|Blackwell)|50[5-9]0(?: Ti)?))",
     "50[6-9]0 [Tt][iI]"},
    {"11.0", "(?:Jetson|AGX) Thor"},
    {"10.3", "(*F)", "G?B300"},
    {"10.0", "(*F)", "G?B[12]00"},
    {"9.0", "(*F)", "G?[Hh]-?[128]00|H20"},
    {"8.9", R"(RTX (?:\d{3,4}(?: SFF)? Ada|40[5-9]0(?: Ti)?))",
     "L40[Ss]?|L20|L4|40[6-9]0 [Tt][iI]"},
    {"8.7", "(?:Jetson|AGX) Orin|Orin (?:Nano|NX)"},
    {"8.6", R"(RTX (?:A\d{3,4}|30[5-9]0(?: Ti)?|2050)|MX 570)",
     "A[2456][05]00|A10G?|A16|A40|A2|30[6-9]0 [Tt][iI]"},
    {"8.0", "(*F)", "[Aa]-?[18]00|A30"},
    {"7.5", "GTX 16[3-6]0|RTX (?:20[6-8]0(?: Ti)?|[3-8]000)|TITAN RTX|MX [45]50",
     "T4G?|T[12]000|T[46]00|20[6-8]0 [Tt][iI]|16[56]0 [Tt][iI]"},
    {"7.2", "(?:Jetson|AGX) Xavier|Xavier NX"},
    {"7.0", "TITAN V", "G?[Vv]-?100S?"},
    {"6.1", "GTX? 10[3-8]0(?: Ti)?|TITAN Xp|TITAN X \\(Pascal|MX [123][35]0",
     "P40|P4|P[12456][02]00|P10[246]|10[5-8]0 [Tt][iI]"},
    {"6.0", "(*F)", "G?[Pp]-?100"},
    {"5.2", "GTX (?:9[5-8]0|TITAN X)", "M[46]0"},
    {"5.0", "GTX 750|GeForce 9[2-4]0M"},
    {"3.7", "(*F)", "K80"},
    {"3.5", "GTX 780", "K[24]0"},
    // A bare model number counts only beside a word that shows it to be one.
    {"12.0", "(*F)", "(?&before)50[6-9]0|50[6-9]0(?&after)"},
    {"8.9", "(*F)", "(?&before)40[6-9]0|40[6-9]0(?&after)"},
    {"8.6", "(*F)", "(?&before)30[6-9]0|30[6-9]0(?&after)"},
    {"7.5", "(*F)", "(?&before)20[6-8]0|20[6-8]0(?&after)"},
};

constexpr std::string_view kModelNumberContexts = R"((?(DEFINE)
  (?<before> (?i) (?<= \ba\x20 | \bmy\x20 | \bon\x20 | \bdual\x20 | \bsingle\x20 | \bnvidia\x20
                     | \bgeforce\x20 | \d[x*] | \dx\x20 | gpu:\x20 | \+\x20 ))
  (?<after> (?i) \x20?super | s\b | (?= \x20 (?: gpu | card | \d\d?gb? \b ) | \x20? [x*] \d \b ))
))";

std::string replace_spaces(std::string_view name) {
  std::string pattern;
  for (const char character : name) {
    pattern +=
        character == ' ' ? std::string_view(R"([\x20_-]?)") : std::string_view(&character, 1);
  }
  return pattern;
}

// Capture group n + 1 is the name from row n of kProducts.
Regex make_product_regex() {
  constexpr std::string_view kRowPattern = R"((?|
      (?i: ({0}) ) (?!\d)
    | (?i: (?:nvidia|tesla|quadro) [\x20_-]? ({1}) ) (?!\d)
    | (?: (?<![\w.=-]) | (?<=\dx) ) ({1}) (?: \b | (?=x\d|s\b) )
  ))";
  std::vector<std::string> rows;
  for (const ProductRow& row : kProducts) {
    rows.push_back(fmt::format(fmt::runtime(kRowPattern), replace_spaces(row.name),
                               replace_spaces(row.short_name)));
  }
  return Regex(fmt::format("(?:{}){}", fmt::join(rows, "|"), kModelNumberContexts));
}

}  // namespace

std::optional<NamedGpu> find_gpu_name(std::string_view text) {
  static const Regex product_regex = make_product_regex();
  const std::optional<RegexMatch> match = product_regex.find_first(text);
  if (!match) return std::nullopt;
  size_t row = 0;
  while (match->groups[row + 1].empty()) ++row;
  std::string device = to_lower_case(match->groups[row + 1]);
  std::erase_if(device, [](char byte) { return byte == ' ' || byte == '-' || byte == '_'; });
  if (std::ranges::count(get_known_gpu_names(), device) == 0) device = kProducts[row].capability;
  return NamedGpu{device, match->position, match->position + match->groups[0].size()};
}

std::string find_other_vendor_gpu(std::string_view text) {
  const auto match = Regex(R"(Radeon (?: \x20 (?: RX | PRO | Pro | XTX? | \w?\d\w* )){1,4}
      | \b MI\d{2,3}[AX]? \b | \b gfx\d[\da-f]{2,3} \b | Apple \x20 M\d
      | \b Arc (?: \(TM\) )? \x20 [AB]\d{3})")
                         .find_first(text);
  return match ? std::string(match->groups[0]) : "";
}

}  // namespace temper::fuzz
