// For tests: a store in a temporary directory, small models, and a mock registry that serves a
// store.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <string>

#include "runtime/base/error_testing.h"
#include "runtime/formats/gguf.h"
#include "runtime/model/synthetic/synthetic.h"
#include "runtime/store/blobs.h"
#include "runtime/store/create.h"
#include "runtime/store/hub_testing.h"
#include "runtime/store/staging_file.h"

namespace temper {

inline void ignore_progress(const Progress& /*progress*/) {}

class TestStore : public TemporaryDirectory, public ModelStore {
 public:
  explicit TestStore(const std::string& registry = "", const std::string& ollama_directory = "",
                     const std::string& hub_url = "")
      : ModelStore({.directory = *this / "models",
                    .endpoint = hub_url,
                    .ollama_directory = ollama_directory,
                    .registry = registry,
                    .transfer_options = {.initial_backoff = std::chrono::milliseconds(1)}}) {}

  const std::string& get_store_directory() const { return get_options().directory; }

  // Writes a small model whose weights depend on `seed`, and returns its path. Each unit of
  // `intermediate_size` adds 96 bytes.
  std::string write_weights(int seed, uint32_t intermediate_size = 8) const {
    const SyntheticShape shape = {"small", "llama", 1,     8,  intermediate_size, 1, 1, 8, 512,
                                  64,      true,    1e-5F, 1e4};
    std::string path = *this / fmt::format("{}.gguf", seed);
    write_gguf(path, make_synthetic_model(shape, "f32", seed));
    return path;
  }

  StoredModel create(std::string_view name, const CreateSpec& spec) const {
    create_model(*this, name, spec, ignore_progress);
    return get_model(name);
  }
  StoredModel create(std::string_view name, int seed, uint32_t intermediate_size = 8) const {
    return create(name, {.path = write_weights(seed, intermediate_size),
                         .settings = {.system = fmt::format("system {}", seed)}});
  }

  std::vector<std::string> list_names() const {
    std::vector<std::string> listed;
    for (const ModelSummary& model : list_models()) listed.push_back(model.name);
    return listed;
  }
  std::vector<std::string> list_files(const std::string& part) const {
    return list_directory_if_exists(get_store_directory() + "/" + part);
  }

  // Checks that every blob hashes to the digest in its name.
  void expect_blobs_match_digests() const {
    for (const std::string& name : list_files("blobs")) {
      EXPECT_EQ(compute_digest(read_file(get_store_directory() + "/blobs/" + name)),
                "sha256:" + name.substr(7));
    }
  }

  // Returns the response of a registry that contains this store's models.
  std::string handle_registry_request(const LoopbackRequest& request) const {
    const std::string url = request.get_path();
    const std::string last_segment = url.substr(url.rfind('/') + 1);
    if (request.contains("/blobs/"))
      return request.make_range_response(
          read_file(get_blob_path(get_store_directory(), last_segment)));
    const size_t start = std::string_view("/v2/").size();
    const std::string name =
        url.substr(start, url.find("/manifests/") - start) + ":" + last_segment;
    return contains(name) ? request.make_response(200, get_model(name).manifest_text)
                          : request.make_response(404);
  }
};

// Returns the GGUF file `weights` with an architecture that Temper does not support.
inline std::string make_unsupported_weights(std::string weights) {
  return weights.replace(weights.find("llama", weights.find("general.architecture")), 5, "mamba");
}

// Corrupts the file at `path` in place.
inline void flip_last_bit(const std::string& path) {
  const File file(path, O_RDWR);
  const auto last = static_cast<off_t>(file.size() - 1);
  char byte = 0;
  ASSERT_EQ(pread(file.get_descriptor(), &byte, 1, last), 1);
  byte ^= 1;
  ASSERT_EQ(pwrite(file.get_descriptor(), &byte, 1, last), 1);
}

}  // namespace temper
