#include "runtime/store/hub_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/store/blobs.h"
#include "runtime/store/hub.h"
#include "runtime/store/staging_file.h"

namespace temper {
namespace {

// An exclusive lock on a repository's directory, which it creates.
class RepositoryLock {
 public:
  explicit RepositoryLock(const std::string& directory)
      : file_(prepare_path(directory), O_WRONLY | O_CREAT) {
    if (flock(file_.get_descriptor(), LOCK_EX | LOCK_NB) == 0) return;
    log(LogLevel::info, "waiting for another download into {}", directory);
    if (TEMP_FAILURE_RETRY(flock(file_.get_descriptor(), LOCK_EX)) != 0) {
      throw_file_error("lock", file_.get_path());
    }
  }

 private:
  static std::string prepare_path(const std::string& directory) {
    create_directories(directory);
    return directory + "/.lock";
  }

  File file_;
};

std::string get_record_path(const HubName& name, const StoreOptions& options) {
  return fmt::format("{}/:{}", get_hub_cache_directory(name, options), name.quant);
}

// Returns the name of each complete download of `repository`.
std::vector<HubName> list_complete_names(const std::string& repository,
                                         const StoreOptions& options) {
  std::vector<HubName> names;
  for (const std::string& entry :
       list_directory_if_exists(get_hub_cache_directory({repository, ""}, options))) {
    HubName name{repository, entry.substr(1)};
    if (entry.starts_with(':') && find_hub_download(name, options))
      names.push_back(std::move(name));
  }
  return names;
}

// Returns the paths of all files under `directory`.
std::vector<std::string> list_files_recursively(const std::string& directory) {
  std::vector<std::string> files;
  for (std::vector pending = {directory}; !pending.empty();) {
    const std::string parent = std::move(pending.back());
    pending.pop_back();
    for (const std::string& name : list_directory_if_exists(parent)) {
      std::string path = fmt::format("{}/{}", parent, name);
      (is_file(path) ? files : pending).push_back(std::move(path));
    }
  }
  return files;
}

// Returns the files of the model at `path`. GGUF models share a commit's directory with the
// safetensors model.
std::vector<std::string> list_model_files(const std::string& path) {
  if (!is_file(path)) {
    std::vector<std::string> files = list_files_recursively(path);
    std::erase_if(files, [](const std::string& file) { return file.ends_with(".gguf"); });
    return files;
  }
  return list_gguf_parts(path);
}

// Summarizes `files`, of which some may have been removed concurrently.
HubDownload summarize_files(const HubName& name, const std::vector<std::string>& files) {
  HubDownload download{.name = name.to_string()};
  for (const std::string& file : files) {
    if (!is_file(file)) continue;
    download.size_bytes += get_file_size(file);
    download.modified = std::max(download.modified, get_modification_time(file));
  }
  return download;
}

void append_repository_downloads(const std::string& repository, const StoreOptions& options,
                                 std::vector<HubDownload>& downloads) {
  const std::vector<HubName> names = list_complete_names(repository, options);
  for (const HubName& name : names) {
    const std::string path = find_hub_download(name, options).value_or("");
    downloads.push_back(summarize_files(name, list_model_files(path)));
  }
  if (!names.empty()) return;
  const HubName name{repository, ""};
  const std::string directory = get_hub_cache_directory(name, options);
  HubDownload partial = summarize_files(name, list_files_recursively(directory));
  if (partial.size_bytes > 0) downloads.push_back(std::move(partial));
}

}  // namespace

std::string get_hub_cache_directory(const HubName& name, const StoreOptions& options) {
  return fmt::format("{}/hf.co/{}", options.directory, name.repository);
}

std::optional<std::string> find_hub_download(const HubName& name, const StoreOptions& options) {
  const std::string record_path = get_record_path(name, options);
  if (options.directory.empty() || !is_file(record_path)) return std::nullopt;
  const std::string relative_path = read_file(record_path);
  std::string path = get_hub_cache_directory(name, options) + "/" + relative_path;
  if (!is_safe_path(relative_path) || !(is_file(path) || is_directory(path))) return std::nullopt;
  return path;
}

std::string fetch_hub_download(const HubName& name, const StoreOptions& options) {
  if (options.directory.empty()) {
    fail(ErrorCode::invalid_argument,
         "there is no directory for downloads: set TEMPER_MODELS or HOME");
  }
  if (auto path = find_hub_download(name, options)) return *std::move(path);
  HubRevision revision(name, options);
  const std::string directory = get_hub_cache_directory(name, options);
  const RepositoryLock lock(directory);
  if (auto path = find_hub_download(name, options)) return *std::move(path);
  const std::string relative_path = revision.download_model({.directory = directory});
  write_file_atomically(get_record_path(name, options), relative_path);
  return directory + "/" + relative_path;
}

std::vector<HubDownload> list_hub_downloads(const StoreOptions& options) {
  std::vector<HubDownload> downloads;
  if (options.directory.empty()) return downloads;
  const std::string root = options.directory + "/hf.co/";
  for (const std::string& owner : list_directory_if_exists(root)) {
    for (const std::string& name : list_directory_if_exists(root + owner)) {
      append_repository_downloads(fmt::format("{}/{}", owner, name), options, downloads);
    }
  }
  return downloads;
}

bool remove_hub_download(const HubName& name, const StoreOptions& options) {
  const std::string directory = get_hub_cache_directory(name, options);
  if (options.directory.empty() || !is_directory(directory)) return false;
  const RepositoryLock lock(directory);
  const std::optional<std::string> path = find_hub_download(name, options);
  if (path) remove_recursively(get_record_path(name, options));
  const std::vector<HubName> other_names = list_complete_names(name.repository, options);
  if (other_names.empty()) {
    remove_recursively(directory);
    rmdir(directory.substr(0, directory.rfind('/')).c_str());  // Fails unless it is empty.
    return true;
  }
  const auto uses_path = [&](const HubName& other) {
    return find_hub_download(other, options) == path;
  };
  if (path && std::ranges::none_of(other_names, uses_path)) {
    std::ranges::for_each(list_model_files(*path), remove_recursively);
  }
  return path.has_value();
}

}  // namespace temper
