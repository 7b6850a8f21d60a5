// Hub models that were downloaded as files for a MODEL argument, and not converted into layers:
//
//   hf.co/OWNER/NAME/COMMIT/...   the files of one revision
//   hf.co/OWNER/NAME/:QUANT       the model's relative path, written last (":" for no quant)
//   hf.co/OWNER/NAME/.lock        held while the directory changes
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "runtime/store/hub_name.h"
#include "runtime/store/store_options.h"

namespace temper {

struct HubDownload {
  std::string name;  // hf.co/OWNER/NAME:TAG
  uint64_t size_bytes = 0;
  std::chrono::system_clock::time_point modified;
};

// Returns the directory for the repository of `name`, which need not exist.
std::string get_hub_cache_directory(const HubName& name, const StoreOptions& options);

// Returns the path of the model `name`, if its download is complete.
std::optional<std::string> find_hub_download(const HubName& name, const StoreOptions& options);
// Returns the path of the model `name`. Makes no request if its download is complete.
std::string fetch_hub_download(const HubName& name, const StoreOptions& options);

// A repository with only partial downloads has one entry, with the tag `latest`.
std::vector<HubDownload> list_hub_downloads(const StoreOptions& options);
// Removes the files that only `name` uses. Returns false if it has none.
bool remove_hub_download(const HubName& name, const StoreOptions& options);

}  // namespace temper
