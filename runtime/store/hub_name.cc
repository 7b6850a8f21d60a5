#include "runtime/store/hub_name.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// The types that a name without a quant selects, in order: Q4_K_M and its neighbours, then larger
// types, then smaller ones.
constexpr auto kDefaultQuants = std::to_array<std::string_view>(
    {"Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "Q4_1", "Q5_K_M", "Q5_K_S", "Q5_K",   "Q5_0",   "Q5_1",
     "Q6_K",   "Q8_0",   "F16",  "FP16", "BF16", "F32",    "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"});

bool is_valid_name_part(std::string_view part) {
  return !part.empty() && part.size() <= 128 && part.front() != '.' &&
         std::ranges::all_of(part, [](unsigned char character) {
           return std::isalnum(character) != 0 || character == '-' || character == '_' ||
                  character == '.';
         });
}

// Returns true if the name of `file`, without its part number and extension, contains `quant` as a
// separate word. An underscore may precede it but not follow it: Q4_K does not match Q4_K_M.
bool has_quant(const std::string& file, std::string_view quant) {
  const std::optional<PartName> part = PartName::parse(file);
  const std::string name = to_upper_case("/" + (part ? part->stem + ".gguf" : file) + ".");
  for (size_t offset = 0; (offset = name.find(quant, offset + 1)) != kNotFound;) {
    if (std::isalnum(static_cast<uint8_t>(name[offset - 1])) == 0 &&
        name.find_first_of(".-", offset + quant.size()) == offset + quant.size()) {
      return true;
    }
  }
  return false;
}

bool is_first_model_part(const std::string& file) {
  const std::optional<PartName> part = PartName::parse(file);
  return file.ends_with(".gguf") && is_safe_path(file) && (!part || part->number == 1) &&
         to_upper_case(file).find("MMPROJ") == kNotFound;
}

std::vector<std::string> filter_by_quant(std::vector<std::string> models, std::string_view quant) {
  std::erase_if(models, [&](const std::string& model) { return !has_quant(model, quant); });
  return models;
}

// Returns those of `models` that have the first default type that any has, or else all.
std::vector<std::string> filter_by_default_quant(const std::vector<std::string>& models) {
  for (const std::string_view quant : kDefaultQuants) {
    if (auto matches = filter_by_quant(models, quant); !matches.empty()) return matches;
  }
  return models;
}

}  // namespace

std::optional<HubName> HubName::parse(std::string_view model) {
  std::string_view rest = model;
  if (rest.starts_with("https://")) rest.remove_prefix(std::string_view("https://").size());
  if (!rest.starts_with("hf.co/") && !rest.starts_with("huggingface.co/")) return std::nullopt;
  rest.remove_prefix(rest.find('/') + 1);
  if (rest.ends_with('/')) rest.remove_suffix(1);
  const size_t colon = rest.find(':');
  const std::string_view repository = rest.substr(0, colon);
  const std::string quant = to_upper_case(colon == kNotFound ? "LATEST" : rest.substr(colon + 1));
  const size_t slash = repository.find('/');
  if (slash == kNotFound || !is_valid_name_part(repository.substr(0, slash)) ||
      !is_valid_name_part(repository.substr(slash + 1)) || !is_valid_name_part(quant)) {
    fail(ErrorCode::invalid_argument, "'{}' is not of the form hf.co/OWNER/NAME[:QUANT]",
         make_printable(model));
  }
  return HubName{std::string(repository), quant == "LATEST" ? "" : quant};
}

std::string HubName::to_string() const {
  return fmt::format("hf.co/{}:{}", repository, quant.empty() ? "latest" : quant);
}

bool is_safe_path(std::string_view path) {
  const std::string rooted = "/" + std::string(path) + "/";
  return path.size() <= 200 && rooted.find("/.") == kNotFound && rooted.find("//") == kNotFound &&
         std::ranges::none_of(path, [](unsigned char character) {
           return character < ' ' || character == 0x7f || character == '\\';
         });
}

std::vector<std::string> list_gguf_parts(const std::string& first_part) {
  std::vector<std::string> parts = {first_part};
  if (const std::optional<PartName> part = PartName::parse(first_part)) {
    for (int64_t number = 2; number <= part->part_count; ++number) {
      parts.push_back(part->format_for_part(number));
    }
  }
  return parts;
}

std::vector<std::string> choose_gguf(const HubName& name, std::span<const std::string> files) {
  std::vector<std::string> models;
  std::ranges::copy_if(files, std::back_inserter(models), is_first_model_part);
  if (models.empty()) {
    fail(ErrorCode::not_found, "hf.co/{} has no {}GGUF model", name.repository,
         name.quant.empty() ? "safetensors or " : "");
  }
  const std::vector<std::string> matches =
      name.quant.empty() ? filter_by_default_quant(models) : filter_by_quant(models, name.quant);
  if (matches.empty()) {
    std::string choices;
    for (const std::string& model : models) choices += "\n  " + make_printable(model);
    fail(ErrorCode::not_found,
         "hf.co/{} has no {} model; put one of these files' types after a colon:{}",
         name.repository, name.quant, choices);
  }
  // Prefer the shortest name: Q4_K_M over UD-Q4_K_M, and a single file over a split one.
  return list_gguf_parts(std::ranges::min(matches, {}, &std::string::size));
}

}  // namespace temper
