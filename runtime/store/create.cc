#include "runtime/store/create.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/formats/gguf.h"
#include "runtime/formats/printable.h"
#include "runtime/model/convert/calibration.h"
#include "runtime/model/convert/gguf_conversion.h"
#include "runtime/model/synthetic/synthetic.h"
#include "runtime/quantize/quantize.h"
#include "runtime/store/blobs.h"
#include "runtime/store/digest.h"
#include "runtime/store/hub_name.h"
#include "runtime/store/support_check.h"
#include "runtime/store/transaction.h"
#include "runtime/text/go_template.h"
#include "runtime/text/pre_tokenizer_names.h"

namespace temper {
namespace {

std::string make_layer_type(std::string_view kind) {
  return fmt::format("{}{}", kLayerTypePrefix, kind);
}

// Formats the number of weights in `file` as Ollama does: "8B", "1.2B", "134.52M", "230K".
std::string format_parameter_count(const ModelFile& file) {
  double count = 0;
  for (const StoredTensor& tensor : file.get_tensors()) {
    count += static_cast<double>(tensor.type.get_element_count());
  }
  const auto format_in_unit = [&](double unit, int decimals, char letter) {
    return fmt::format("{:.{}f}{}", count / unit, std::fmod(count, unit) == 0 ? 0 : decimals,
                       letter);
  };
  if (count >= 1e9) return format_in_unit(1e9, 1, 'B');
  if (count >= 1e6) return format_in_unit(1e6, 2, 'M');
  return count >= 1e3 ? format_in_unit(1e3, 0, 'K') : fmt::format("{}", count);
}

ModelDetails make_model_details(const ModelFile& file) {
  const auto family = file.get_metadata().get<std::string>("general.architecture");
  const auto file_type = file.get_metadata().get_or<int64_t>("general.file_type", -1);
  const auto mix = std::ranges::find(list_mixes(), file_type, &Mix::file_type);
  return {.format = "gguf",
          .family = family,
          .families = {family},
          .parameter_size = format_parameter_count(file),
          .quantization = mix == list_mixes().end() ? "unknown" : to_upper_case(mix->name)};
}

void create_symlink(const std::string& target, const std::string& path) {
  const std::unique_ptr<char, void (*)(void*)> absolute(realpath(target.c_str(), nullptr), free);
  if (!absolute || symlink(absolute.get(), path.c_str()) != 0) throw_file_error("create", path);
}

class ModelBuilder {
 public:
  ModelBuilder(const ModelStore& store, const CreateSpec& spec, const ProgressSink& progress)
      : store_(store),
        spec_(spec),
        progress_(progress),
        transaction_(store.get_options(), progress),
        staging_directory_(store.get_options().directory) {}

  void build(const ModelName& name) {
    if (!spec_.from.empty()) {
      inherit_from(store_.get_model(spec_.from));
    } else if (!spec_.path.empty()) {
      add_weights_from_path(spec_.path);
    } else {
      add_uploaded_weights();
    }
    add_settings(spec_.settings);
    details_.source_digest = spec_.source_digest;
    const Layer config = transaction_.add_text(std::string(kConfigType), details_.to_json(layers_));
    const std::string manifest = Manifest{config, layers_}.to_json();
    // Validate the manifest, so that an unreadable one never replaces a model.
    Manifest::parse(manifest, "the new manifest");
    transaction_.commit(name, manifest);
  }

 private:
  bool modifies_weights() const { return !spec_.quantize.empty() || !spec_.pre_tokenizer.empty(); }

  void inherit_from(const StoredModel& base) {
    reject_adapter(base.manifest, base.name);
    const bool needs_conversion = modifies_weights();
    if (needs_conversion) {
      convert_and_add_weights(open_weights([&] { return store_.open_weights(base); }));
    }
    for (const Layer& layer : base.manifest.layers) {
      if (needs_conversion && layer.get_kind() == "model") continue;
      progress_({"using existing layer " + layer.digest});
      transaction_.retain_layer(layer);
      layers_.push_back(layer);
    }
    if (!needs_conversion) {
      check_model_supported(open_gguf(base.weights_path));
      details_ = base.details;
    }
    details_.renderer = base.details.renderer;
    details_.parser = base.details.parser;
    parameters_ = base.settings.parameters;
  }

  // Returns true if the file at `path` can be stored as the weights layer unchanged.
  bool can_store_without_conversion(const std::string& path) const {
    return !modifies_weights() && is_file(path) &&
           read_gguf_metadata(path).get_or<int64_t>("split.count", 1) <= 1;
  }

  void add_weights_from_path(const std::string& path) {
    const ModelFile file = open_weights([&] {
      return is_synthetic_name(path) ? make_synthetic_model(path) : open_model_file(path);
    });
    if (!can_store_without_conversion(path)) return convert_and_add_weights(file);
    details_ = make_model_details(file);
    layers_.push_back(transaction_.add_file(make_layer_type("model"), path));
  }

  // Links the uploaded blobs under their file names in the staging directory, and reads that as a
  // model directory.
  void add_uploaded_weights() {
    const std::string upload_directory = staging_directory_.get_path() + "/files";
    std::vector<std::string> paths;
    for (const auto& [name, digest] : spec_.files) {
      transaction_.pin(digest);
      if (!store_.has_blob(digest)) {
        fail(ErrorCode::invalid_argument, "the blob {} has not been uploaded", digest);
      }
      if (!is_safe_path(name)) {
        fail(ErrorCode::invalid_argument, "invalid file name '{}'", make_printable(name));
      }
      const std::string& path = paths.emplace_back(fmt::format("{}/{}", upload_directory, name));
      create_directories(path.substr(0, path.rfind('/')));
      create_symlink(get_blob_path(store_.get_options().directory, digest), path);
    }
    if (spec_.files.contains("config.json")) return add_weights_from_path(upload_directory);
    const ModelFile file = open_weights([&] { return open_gguf_parts(paths); });
    if (!can_store_without_conversion(paths.front())) return convert_and_add_weights(file);
    const std::string& digest = spec_.files.begin()->second;
    progress_({"using existing layer " + digest});
    details_ = make_model_details(file);
    layers_.push_back({make_layer_type("model"), digest, get_file_size(paths.front())});
  }

  ModelFile open_weights(const std::function<ModelFile()>& open) const {
    progress_({"parsing the weights"});
    ModelFile file = open();
    set_pre_tokenizer(file, spec_.pre_tokenizer);
    check_model_supported(file);
    return file;
  }

  ModelFile quantize_weights(const ModelFile& gguf, ThreadPool& pool) const {
    const Mix& mix = find_mix(spec_.quantize);
    return quantize(gguf, mix, pool, is_float(mix.base) ? Importance() : calibrate(gguf, 0));
  }

  // Converts `file` to a single GGUF file, quantized if requested, and adds it as the weights
  // layer.
  void convert_and_add_weights(const ModelFile& file) {
    const ModelFile gguf = convert_to_gguf(file);
    const std::string path = staging_directory_.get_path() + "/model.gguf";
    uint64_t bytes = 0;
    for (const StoredTensor& tensor : gguf.get_tensors()) bytes += tensor.type.get_size_bytes();
    ProgressReporter progress_reporter(progress_,
                                       {.status = "converting the weights", .total = bytes});
    ThreadPool pool;
    Digest hash = Digest::make_sha256();
    write_gguf(
        path, spec_.quantize.empty() ? gguf : quantize_weights(gguf, pool),
        [&](const StoredTensor& tensor) {
          progress_reporter.add_completed(gguf.get_tensor(tensor.name).type.get_size_bytes());
        },
        [&](std::string_view chunk) { hash.update(chunk); });
    details_ = make_model_details(open_gguf(path));
    layers_.push_back(
        transaction_.move_in_file(make_layer_type("model"), path, "sha256:" + hash.finish()));
  }

  void add_settings(const ModelSettings& settings) {
    if (!settings.go_template.empty()) {
      remove_layers("prompt");
      replace_layer("template", settings.go_template);
      details_.renderer.clear();
    }
    if (!settings.system.empty()) replace_layer("system", settings.system);
    for (const std::string& license : settings.licenses) add_text_layer("license", license);
    if (!settings.parameters.empty()) {
      for (const auto& [name, value] : settings.parameters) parameters_[name] = value;
      replace_layer("params", to_json(parameters_));
    }
    if (!settings.messages.empty()) replace_layer("messages", to_json(settings.messages));
  }

  void remove_layers(std::string_view kind) {
    std::erase_if(layers_, [&](const Layer& layer) { return layer.get_kind() == kind; });
  }

  void replace_layer(std::string_view kind, std::string_view text) {
    remove_layers(kind);
    add_text_layer(kind, text);
  }

  void add_text_layer(std::string_view kind, std::string_view text) {
    Layer layer = transaction_.add_text(make_layer_type(kind), text);
    if (std::ranges::count(layers_, layer) > 0) return;
    progress_({"creating new layer " + layer.digest});
    layers_.push_back(std::move(layer));
  }

  const ModelStore& store_;
  const CreateSpec& spec_;
  const ProgressSink& progress_;
  Transaction transaction_;
  StagingDirectory staging_directory_;
  std::vector<Layer> layers_;
  ModelDetails details_;
  Parameters parameters_;
};

// Performs every check that is possible before any weights are copied.
void validate_spec(const CreateSpec& spec) {
  if (int{spec.from.empty()} + int{spec.path.empty()} + int{spec.files.empty()} != 2) {
    fail(ErrorCode::invalid_argument, "a model is created either from another model or from files");
  }
  if (!spec.quantize.empty()) find_mix(spec.quantize);
  check_pre_tokenizer_name(spec.pre_tokenizer);
  validate_settings(spec.settings);
}

}  // namespace

void validate_settings(const ModelSettings& settings) {
  if (settings.licenses.size() > Manifest::kMaxLayers) {
    fail(ErrorCode::invalid_argument, "there are more than {} licenses", Manifest::kMaxLayers);
  }
  check_parameter_ranges(settings.parameters);
  const GoTemplate checked(settings.go_template);
}

void create_model(const ModelStore& store, std::string_view name, const CreateSpec& spec,
                  const ProgressSink& progress) {
  const ModelName parsed = ModelName::parse(name);
  validate_spec(spec);
  ModelBuilder(store, spec, progress).build(parsed);
  progress({"success"});
}

}  // namespace temper
