#include <algorithm>

#include "runtime/base/letter_case.h"
#include "runtime/server/fields.h"
#include "runtime/server/routes.h"
#include "runtime/store/modelfile.h"

namespace temper::server::routes {
namespace {

JsonText metadata_list_to_json(const Metadata& metadata, std::string_view key) {
  try {
    return JsonText::make_array(metadata.get<std::vector<double>>(key));
  } catch (const Error&) {
    return JsonText::make_array(metadata.get<std::vector<std::string_view>>(key));
  }
}

JsonText metadata_value_to_json(const Metadata& metadata, std::string_view key, bool is_verbose) {
  switch (*metadata.find_type(key)) {
    case ValueType::boolean: return metadata.get<bool>(key);
    case ValueType::string: return metadata.get<std::string_view>(key);
    case ValueType::f32: return static_cast<float>(metadata.get<double>(key));
    case ValueType::list:
      if (key.starts_with("tokenizer.") && !is_verbose) return nullptr;
      return metadata_list_to_json(metadata, key);
    default: return metadata.get<double>(key);
  }
}

JsonText metadata_to_json(const ModelFile& file, bool is_verbose) {
  JsonObjectText keys;
  for (const auto& [key, value] : file.get_metadata().get_entries()) {
    if (key == "general.name" || key == "tokenizer.chat_template") continue;  // As in Ollama.
    keys.add_member(key, metadata_value_to_json(file.get_metadata(), key, is_verbose));
  }
  if (!file.get_metadata().contains("general.parameter_count")) {
    int64_t count = 0;
    for (const StoredTensor& tensor : file.get_tensors()) count += tensor.type.get_element_count();
    keys.add_member("general.parameter_count", count);
  }
  return keys;
}

// Lists the tensors with their shapes in GGUF's order: the innermost extent first.
JsonText tensors_to_json(const ModelFile& file) {
  std::vector<JsonText> tensors;
  for (const StoredTensor& tensor : file.get_tensors()) {
    const std::string type = to_upper_case(get_name(tensor.type.element));
    std::vector<int64_t> shape(tensor.type.shape.begin(), tensor.type.shape.end());
    std::ranges::reverse(shape);
    tensors.push_back(JsonObjectText{
        {"name", tensor.name}, {"type", type}, {"shape", JsonText::make_array(shape)}});
  }
  return JsonText::make_array(tensors);
}

// If a Modelfile cannot represent a setting of `model`, returns one that inherits all of them.
std::string make_modelfile(const StoredModel& model) {
  try {
    return write_modelfile(model);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;
    return write_modelfile(model.name, {});
  }
}

void add_settings(JsonObjectText& response, const ModelSettings& settings,
                  const Metadata& metadata) {
  std::string licenses;
  for (const std::string& license : settings.licenses) {
    licenses.append(licenses.empty() ? "" : "\n").append(license);
  }
  std::string parameters;
  for (const auto& [name, value] : format_parameters(settings.parameters)) {
    parameters += fmt::format("{}{:30} {}", parameters.empty() ? "" : "\n", name, value);
  }
  const auto add_if_set = [&](std::string_view key, std::string_view text) {
    if (!text.empty()) response.add_member(key, text);
  };
  add_if_set("license", licenses);
  add_if_set("parameters", parameters);
  add_if_set("template", settings.go_template.empty()
                             ? metadata.get_or<std::string_view>("tokenizer.chat_template", "")
                             : settings.go_template);
  add_if_set("system", settings.system);
  if (!settings.messages.empty())
    response.add_member("messages", JsonText::from_serialized(to_json(settings.messages)));
}

}  // namespace

void handle_show(Service& service, Call& call) {
  std::string name;
  bool is_verbose = false;
  ModelSettings overrides;
  call.parse_body([&](Json body) {
    // Ollama has removed `template`.
    check_fields(body, {.implemented = "model name verbose system options",
                        .inert = "template",
                        .unsupported = "runner all_manifests"});
    name = read_model_name(body);
    is_verbose = body["verbose"].get_boolean_or(false);
    overrides = {.system = std::string(body["system"].get_string_or("")),
                 .parameters = read_model_parameters(body["options"])};
  });
  StoredModel stored = service.get_store().get_model(name);
  if (!overrides.system.empty()) stored.settings.system = overrides.system;
  for (const auto& [key, value] : overrides.parameters) stored.settings.parameters[key] = value;
  const ModelFile file = open_model_file(stored.weights_path);
  const Metadata& metadata = file.get_metadata();
  const bool is_embedding_model =
      metadata.contains(metadata.get_or<std::string>("general.architecture", "") + ".pooling_type");

  std::vector<std::string_view> capabilities = {"embedding"};
  if (!is_embedding_model) {
    capabilities = list_capabilities(stored.settings, file);
    capabilities.insert(capabilities.begin(), "completion");
  }

  JsonObjectText response{{"modelfile", make_modelfile(stored)}};
  add_settings(response, stored.settings, metadata);
  response.add_member("details", details_to_json(stored.details))
      .add_member("model_info", metadata_to_json(file, is_verbose))
      .add_member("tensors", tensors_to_json(file))
      .add_member("capabilities", JsonText::make_array(capabilities))
      .add_member("modified_at", format_time(stored.modified));
  call.finish(std::move(response));
}

}  // namespace temper::server::routes
