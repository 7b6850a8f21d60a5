#include "fuzz/check/model_settings.h"

#include <charconv>
#include <sstream>

#include "runtime/model/model_spec.h"
#include "runtime/model/synthetic/random_tensor.h"

namespace temper::fuzz {
namespace {

template <class Number>
std::optional<Number> parse_number(const std::string& text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace

ModelSetting parse_model_setting(const std::string& text) {
  const std::string key = text.substr(0, text.find('='));
  const std::string value = text.substr(text.find('=') + 1);
  if (value == "true" || value == "false") return {key, value == "true"};
  if (const auto integer = parse_number<uint32_t>(value)) return {key, *integer};
  if (const auto real = parse_number<double>(value)) return {key, *real};
  if (!value.ends_with(',')) return {key, value};
  std::vector<std::string> items;
  std::istringstream stream(value);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  std::vector<double> numbers;
  for (const std::string& item : items) {
    if (const auto number = parse_number<double>(item)) numbers.push_back(*number);
  }
  return numbers.size() == items.size() ? ModelSetting{key, numbers} : ModelSetting{key, items};
}

void apply_gguf_settings(const ModelCase& model, Metadata& metadata) {
  for (const std::string& text : model.settings) {
    const ModelSetting setting = parse_model_setting(text);
    const std::string key = fmt::format("{}.{}", model.architecture, setting.key);
    if (const auto* real = std::get_if<double>(&setting.value)) {
      metadata.set(key, static_cast<float>(*real));
    } else {
      std::visit([&](const auto& value) { metadata.set(key, value); }, setting.value);
    }
  }
}

void add_optional_biases(uint64_t seed, ModelFile& file) {
  const ModelConfig config = read_model_config(file);
  for (const TensorRole& role : find_architecture(file).layer_tensors) {
    for (int64_t layer = 0; layer < config.layer_count; ++layer) {
      const std::string name = make_layer_name(layer, role.name) + ".bias";
      if (role.bias != Presence::optional || file.has_tensor(name)) continue;
      const TensorType type{ElementType::f32, role.get_shape(config).first(1)};
      const Random random(seed, name);
      file.add_tensor({name, type, [=] { return make_random_tensor(type, {0, 0.1}, random); }});
    }
  }
}

}  // namespace temper::fuzz
