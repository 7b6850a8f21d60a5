#include "runtime/store/catalog.h"

#include <algorithm>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/formats/printable.h"
#include "runtime/store/staging_file.h"

namespace temper {
namespace {

std::vector<std::string> get_store_directories(const StoreOptions& options) {
  std::vector<std::string> directories = {options.directory, options.ollama_directory};
  std::erase(directories, "");
  return directories;
}

std::vector<std::string> get_implied_hosts(const StoreOptions& options,
                                           const std::string& store_directory) {
  std::vector<std::string> hosts = {get_registry_host(options)};
  std::erase(hosts, "");
  for (const std::string& host : list_directory_if_exists(store_directory + "/manifests")) {
    if (is_host_name(host) && host.find(':') == std::string::npos && host != kLocalHost &&
        is_directory(fmt::format("{}/manifests/{}/{}", store_directory, host,
                                 ModelName::kDefaultNamespace))) {
      hosts.push_back(host);
    }
  }
  hosts.emplace_back(kLocalHost);
  return hosts;
}

// Returns the entries that match `pattern`, ignoring case. An empty part of `pattern` is a
// wildcard.
std::vector<CatalogEntry> find_matching_entries(const std::string& store_directory,
                                                const ModelName& pattern) {
  const std::string root = store_directory + "/manifests";
  std::vector<std::string> paths = {""};
  for (const std::string& part : {pattern.host, pattern.name_space, pattern.model, pattern.tag}) {
    std::vector<std::string> child_paths;
    for (const std::string& path : paths) {
      for (const std::string& name : list_directory_if_exists(root + path)) {
        if (part.empty() || equals_ignoring_case(name, part)) {
          child_paths.push_back(fmt::format("{}/{}", path, name));
        }
      }
    }
    paths = std::move(child_paths);
  }
  std::vector<CatalogEntry> entries;
  for (std::string& path : paths) {
    if (!is_file(root + path)) continue;
    path[path.rfind('/')] = ':';
    if (auto name = ModelName::try_parse(path.substr(1)))
      entries.push_back({store_directory, *name});
  }
  return entries;
}

ModelName with_host(ModelName name, std::string host) {
  name.host = std::move(host);
  return name;
}

std::optional<CatalogEntry> find_in_store(const StoreOptions& options,
                                          const std::string& store_directory,
                                          const ModelName& name) {
  for (const std::string& host :
       name.host.empty() ? get_implied_hosts(options, store_directory) : std::vector{name.host}) {
    std::vector<CatalogEntry> entries =
        find_matching_entries(store_directory, with_host(name, host));
    if (!entries.empty()) return std::move(entries.front());
  }
  return std::nullopt;
}

std::optional<CatalogEntry> find_in_any_store(const StoreOptions& options, const ModelName& name) {
  for (const std::string& store_directory : get_store_directories(options)) {
    if (std::optional<CatalogEntry> entry = find_in_store(options, store_directory, name))
      return entry;
  }
  return std::nullopt;
}

}  // namespace

std::string CatalogEntry::get_path() const {
  return fmt::format("{}/manifests/{}/{}/{}/{}", store_directory, name.host, name.name_space,
                     name.model, name.tag);
}

std::string CatalogEntry::read_manifest_text() const {
  return read_file(get_path(), Manifest::kMaxBytes);
}

std::vector<CatalogEntry> list_store_entries(const std::string& store_directory) {
  return find_matching_entries(store_directory, {"", "", "", ""});
}

std::vector<CatalogEntry> list_entries(const StoreOptions& options) {
  std::set<std::string> seen_names;
  const auto insert_name = [&](const ModelName& name) {
    return seen_names.insert(to_lower_case(name.to_string())).second;
  };
  std::vector<CatalogEntry> listed;
  for (const std::string& store_directory : get_store_directories(options)) {
    const std::vector<std::string> hosts = get_implied_hosts(options, store_directory);
    const auto find_host_rank = [&](const CatalogEntry& entry) {
      return std::ranges::find_if(hosts, [&](const std::string& host) {
        return equals_ignoring_case(host, entry.name.host);
      });
    };
    std::vector<CatalogEntry> entries = list_store_entries(store_directory);
    std::ranges::stable_sort(entries, {}, find_host_rank);
    for (CatalogEntry& entry : entries) {
      if (!insert_name(entry.name)) continue;
      const ModelName hostless = with_host(entry.name, "");
      const bool is_implied = find_host_rank(entry) != hosts.end() && insert_name(hostless);
      entry.short_name = (is_implied ? hostless : entry.name).to_string();
      listed.push_back(std::move(entry));
    }
  }
  return listed;
}

std::optional<CatalogEntry> find_entry(const StoreOptions& options, const ModelName& name) {
  std::optional<CatalogEntry> entry = find_in_any_store(options, name);
  if (!entry) return entry;
  const ModelName hostless = with_host(entry->name, "");
  const auto implied = name.host.empty() ? entry : find_in_any_store(options, hostless);
  entry->short_name =
      (implied && implied->get_path() == entry->get_path() ? hostless : entry->name).to_string();
  return entry;
}

CatalogEntry get_destination_entry(const StoreOptions& options, const ModelName& name) {
  if (std::optional<CatalogEntry> entry = find_in_store(options, options.directory, name))
    return *entry;
  if (!name.host.empty()) return {options.directory, name};
  return {options.directory,
          with_host(name, get_implied_hosts(options, options.directory).front())};
}

std::string get_registry_host(const StoreOptions& options) {
  std::string_view host = strip_scheme(options.registry);
  if (host.ends_with('/')) host.remove_suffix(1);
  if (!options.registry.empty() && !is_host_name(host)) {
    fail(ErrorCode::invalid_argument, "TEMPER_REGISTRY is '{}'; write [http://]HOST[:PORT]",
         make_printable(options.registry));
  }
  return std::string(host);
}

}  // namespace temper
