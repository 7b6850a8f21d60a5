#include "runtime/store/hub.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/base/units.h"
#include "runtime/formats/json.h"
#include "runtime/formats/printable.h"
#include "runtime/formats/safetensors.h"
#include "runtime/store/digest.h"
#include "runtime/store/support_check.h"

namespace temper {
namespace {

constexpr uint64_t kMaxSmallFileBytes = 64 * kMiB;

// The files of a model directory that Temper reads, besides the weights and module configs.
constexpr auto kMetadataFiles = std::to_array<std::string_view>(
    {"config.json", "generation_config.json", "tokenizer.json", "tokenizer.model",
     "added_tokens.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
     "chat_template.json", "modules.json", "config_sentence_transformers.json"});
constexpr auto kSettingsFiles = std::to_array<std::string_view>({"template", "system", "params"});

// Also matches the configs of sentence-transformers modules.
bool is_metadata_file(std::string_view file) {
  const auto depth = std::ranges::count(file, '/');
  return std::ranges::count(kMetadataFiles, file) > 0 ||
         (depth == 0 && file.starts_with("sentence_") && file.ends_with("_config.json")) ||
         (depth == 1 && file.ends_with("/config.json") && is_safe_path(file));
}

// Returns true if `file` is a sharded model's index, or may be one of its shards.
bool is_shard_file(std::string_view file) {
  return file == kSafetensorsIndex || (file.ends_with(".safetensors") &&
                                       std::ranges::count(file, '/') == 0 && is_safe_path(file));
}

}  // namespace

HubRevision::HubRevision(HubName name, const StoreOptions& options)
    : name_(std::move(name)), options_(options) {
  if (options.is_hub_offline) {
    fail(ErrorCode::not_found, "cannot download {}, because HF_HUB_OFFLINE is set",
         name_.to_string());
  }
  const std::string url = fmt::format("{}/api/models/{}", options.endpoint, name_.repository);
  const JsonDocument listing(fetch_small_file(url), url);
  const Json commit = listing.get_root()["sha"];
  commit_ = commit.get_string();
  if (!is_hexadecimal(commit_, 40)) commit.throw_invalid("is not a commit");
  for (const Json file : listing.get_root()["siblings"]) {
    files_.emplace_back(file["rfilename"].get_string());
  }
  std::ranges::sort(files_);
  if (!name_.quant.empty() || !(has_file(kSafetensorsFile) || has_file(kSafetensorsIndex))) {
    gguf_parts_ = choose_gguf(name_, files_);
  }
}

std::string HubRevision::describe_files() {
  const auto is_model_file = [&](const std::string& file) {
    if (!gguf_parts_.empty()) return std::ranges::count(gguf_parts_, file) > 0;
    return is_metadata_file(file) ||
           (has_file(kSafetensorsFile) ? file == kSafetensorsFile : is_shard_file(file));
  };
  std::string text;
  for (const std::string& file : files_) {
    if (is_model_file(file) || std::ranges::count(kSettingsFiles, file) > 0) {
      text += fmt::format("{} {}\n", describe_file(file).digest, file);
    }
  }
  return text;
}

std::optional<Layer> HubRevision::find_weights_layer() {
  if (gguf_parts_.size() != 1) return std::nullopt;
  const Download& file = describe_file(gguf_parts_.front());
  if (!is_hexadecimal(file.digest, 64)) return std::nullopt;
  return Layer{fmt::format("{}model", kLayerTypePrefix), "sha256:" + file.digest, file.size};
}

ModelSettings HubRevision::fetch_settings() const {
  const auto fetch_if_present = [&](std::string_view file) {
    return has_file(file) ? fetch_small_file(get_url(file)) : "";
  };
  ModelSettings settings{.go_template = fetch_if_present("template"),
                         .system = fetch_if_present("system")};
  if (const std::string text = fetch_if_present("params"); !text.empty()) {
    const JsonDocument document(text, get_url("params"));
    settings.parameters = read_parameters(document.get_root());
    for (const Json value : document.get_root()) {
      if (is_parameter_name(value.get_key())) continue;
      log(LogLevel::warning, "{}: '{}' is not a parameter, and has no effect in Ollama either",
          document.get_source(), make_printable(value.get_key()));
    }
  }
  return settings;
}

std::string HubRevision::download_model(const DownloadOptions& download_options) {
  const auto fetch = [&](std::string_view file) {
    return fetch_file(std::string(file), download_options);
  };
  if (!gguf_parts_.empty()) {
    std::ranges::for_each(gguf_parts_, fetch);
    return commit_ + "/" + gguf_parts_.front();
  }
  for (const std::string& file : files_) {
    if (is_metadata_file(file)) fetch(file);
  }
  if (download_options.reject_unsupported) {
    check_metadata_supported(open_model_metadata(download_options.directory + "/" + commit_));
  }
  if (has_file(kSafetensorsFile)) {
    fetch(kSafetensorsFile);
  } else {
    std::ranges::for_each(list_shards(fetch(kSafetensorsIndex)), fetch);
  }
  return commit_;
}

bool HubRevision::has_file(std::string_view file) const {
  return std::ranges::binary_search(files_, file);
}

std::string HubRevision::get_url(std::string_view file) const {
  return fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, name_.repository, commit_,
                     escape_path(file));
}

std::string HubRevision::fetch_small_file(const std::string& url) const {
  std::string body;
  require_success(
      fetch_text(
          {.url = url, .token = options_.token, .transfer_options = options_.transfer_options},
          kMaxSmallFileBytes, body),
      url);
  return body;
}

// For a large file the hub redirects to a storage host, and reports the SHA-256 and size in
// X-Linked-* headers. For a small file, the ETag is the Git object id.
const Download& HubRevision::describe_file(const std::string& file) {
  if (described_files_.contains(file)) return described_files_.at(file);
  Download job = {
      .url = get_url(file), .token = options_.token, .transfer_options = options_.transfer_options};
  if (!is_safe_path(file)) fail(ErrorCode::invalid_model, "{}: the file's name is unsafe", job.url);
  const HttpResponse response = send_with_retries([&] {
    return HttpRequest{
        .url = job.url, .token = job.token, .transfer_options = job.transfer_options};
  });
  require_success(response, job.url);
  const auto get_header = [&](std::string_view linked_name, std::string_view name) {
    return response.get_header(response.headers.contains(linked_name) ? linked_name : name);
  };
  job.digest = get_header("x-linked-etag", "etag");
  if (job.digest.starts_with("W/")) job.digest.erase(0, 2);
  std::erase(job.digest, '"');
  const std::string size = get_header("x-linked-size", "content-length");
  if (std::from_chars(size.data(), size.data() + size.size(), job.size).ec != std::errc() ||
      !(is_hexadecimal(job.digest, 64) || is_hexadecimal(job.digest, 40))) {
    fail(ErrorCode::invalid_model, "{}: the server reports no size and digest for the file",
         job.url);
  }
  return described_files_[file] = std::move(job);
}

std::string HubRevision::fetch_file(const std::string& file,
                                    const DownloadOptions& download_options) {
  Download job = describe_file(file);
  const std::string relative_path = fmt::format("/{}/{}", commit_, file);
  job.path = download_options.directory + relative_path;
  job.progress = [&](uint64_t completed_bytes) {
    if (options_.progress) options_.progress({file, completed_bytes, job.size});
  };
  if (download_options.reject_unsupported && !gguf_parts_.empty() && file == gguf_parts_.front()) {
    job.check_prefix = [&](const std::string& path) {
      return check_gguf_prefix_supported(path, file);
    };
  }
  create_directories(job.path.substr(0, job.path.rfind('/')));
  if (!download_options.reuse_directory.empty()) {
    // If there is no such file, or its digest differs, download_file() fetches it.
    std::ignore =
        link((download_options.reuse_directory + relative_path).c_str(), job.path.c_str());
  }
  download_file(job);
  return job.path;
}

}  // namespace temper
