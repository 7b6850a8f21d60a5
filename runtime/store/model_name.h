// The name of a stored model: [HOST/][NAMESPACE/]MODEL[:TAG].
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace temper {

// Each part is safe to use as a file name and in a URL.
struct ModelName {
  static constexpr std::string_view kDefaultNamespace = "library";

  std::string host;  // Includes the port, if any. Empty if the name omits the host.
  std::string name_space{kDefaultNamespace};
  std::string model;
  std::string tag = "latest";

  // Returns nullopt for an invalid name. A URL scheme before the host is ignored.
  static std::optional<ModelName> try_parse(std::string_view text);
  // Throws `invalid_argument` for an invalid name.
  static ModelName parse(std::string_view text);

  // Formats the name. If it has no host, the default namespace is omitted.
  std::string to_string() const;
};

bool equals_ignoring_case(std::string_view left, std::string_view right);
bool is_host_name(std::string_view text);
std::string_view strip_scheme(std::string_view address);

}  // namespace temper
