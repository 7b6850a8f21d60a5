// Resolves model names to manifest files.
//
// A name without a host is searched for under these hosts, in order: the configured registry; each
// host without a port that has a `library` namespace in the store, which identifies the default
// registry of an Ollama store; and `local`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/store/manifest.h"
#include "runtime/store/model_name.h"
#include "runtime/store/store_options.h"

namespace temper {

// The host of a model that came from no registry.
inline constexpr std::string_view kLocalHost = "local";

struct CatalogEntry {
  std::string store_directory;
  ModelName name;  // With its host, and in the letter case used on disk.
  std::string short_name = {};

  std::string get_path() const;
  std::string read_manifest_text() const;
  Manifest read_manifest() const { return Manifest::parse(read_manifest_text(), get_path()); }
};

// Returns every manifest in one store, with `short_name` unset.
std::vector<CatalogEntry> list_store_entries(const std::string& store_directory);

// Returns the manifests of both stores, except those shadowed by an earlier one of the same name.
std::vector<CatalogEntry> list_entries(const StoreOptions& options);
std::optional<CatalogEntry> find_entry(const StoreOptions& options, const ModelName& name);
// Returns the entry to write for `name`: the existing one in Temper's store, or else a new one.
CatalogEntry get_destination_entry(const StoreOptions& options, const ModelName& name);

// Returns the configured registry's host, or an empty string. Throws `invalid_argument` if it is
// malformed.
std::string get_registry_host(const StoreOptions& options);

}  // namespace temper
