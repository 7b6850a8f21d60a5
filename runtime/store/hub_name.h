// Model names on the Hugging Face hub, and the selection of a repository's GGUF files.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace temper {

struct HubName {
  std::string repository;  // OWNER/NAME
  std::string quant;       // In upper case, or empty.

  // Returns nullopt unless `model` starts with hf.co/ or huggingface.co/. Throws `invalid_argument`
  // if the rest is malformed.
  static std::optional<HubName> parse(std::string_view model);
  // Returns the canonical spelling, hf.co/OWNER/NAME:TAG.
  std::string to_string() const;
};

// Returns true if the relative `path` stays inside its directory and has no hidden component.
bool is_safe_path(std::string_view path);

// Returns the names of all parts of the GGUF model whose first part is `first_part`.
std::vector<std::string> list_gguf_parts(const std::string& first_part);

// Returns the parts of the GGUF model in `files` that matches `name.quant`, or throws `not_found`,
// listing the choices. Without a quant it selects Q4_K_M, or else the nearest type that is there.
std::vector<std::string> choose_gguf(const HubName& name, std::span<const std::string> files);

}  // namespace temper
