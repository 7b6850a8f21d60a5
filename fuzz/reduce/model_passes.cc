// Reduction passes over a case's model and its requests.

#include "fuzz/reduce/search.h"

namespace temper::fuzz {
namespace {

void shrink_request(Search& search, size_t index) {
  const auto get_request = [&](auto& test_case) -> auto& {
    return test_case.model->requests[index];
  };
  search.try_change(
      [&](Case& candidate) { get_request(candidate).cancel_after_step_count.reset(); });
  search.try_change([&](Case& candidate) { get_request(candidate).stop_strings.clear(); });
  for (size_t stop = get_request(search.get_best_case()).stop_strings.size(); stop-- > 0;) {
    search.try_change([&](Case& candidate) {
      std::vector<std::string>& stops = get_request(candidate).stop_strings;
      stops.erase(stops.begin() + static_cast<ptrdiff_t>(stop));
    });
  }
  simplify_sampler_settings(
      search, [&](Case& candidate) -> auto& { return get_request(candidate).sampling; });
  for (const auto number : {&TraceRequest::max_tokens, &TraceRequest::prefix_token_count,
                            &TraceRequest::delay_step_count}) {
    search.minimize_number(
        0, get_request(search.get_best_case()).*number,
        [&](Case& candidate, uint64_t value) { get_request(candidate).*number = value; });
  }
  search.minimize_number(
      1, get_request(search.get_best_case()).prompt.size(),
      [&](Case& candidate, uint64_t size) { get_request(candidate).prompt.resize(size); });
}

}  // namespace

void shrink_model(Search& search) {
  for (size_t index = search.get_best_case().model->requests.size(); index-- > 0;) {
    search.try_change([&](Case& candidate) {
      std::vector<TraceRequest>& requests = candidate.model->requests;
      requests.erase(requests.begin() + static_cast<ptrdiff_t>(index));
    });
  }
  const ModelCase defaults;
  search.try_change([&](Case& candidate) { candidate.model->corruption = defaults.corruption; });
  search.try_change([&](Case& candidate) { candidate.model->type = defaults.type; });
  search.try_change([&](Case& candidate) { candidate.model->cache_type = defaults.cache_type; });
  search.try_change(
      [&](Case& candidate) { candidate.model->architecture = defaults.architecture; });
  search.try_change([](Case& candidate) { candidate.model->gpu_layer_count.reset(); });
  search.try_change([](Case& candidate) { candidate.model->has_biases = false; });
  search.try_change([](Case& candidate) { candidate.model->has_alternative_layout = false; });
  search.try_change([](Case& candidate) { candidate.model->is_directory = false; });
  search.try_change([](Case& candidate) { candidate.model->quantization.clear(); });
  search.try_change([](Case& candidate) { candidate.model->settings.clear(); });
  for (ptrdiff_t index = std::ssize(search.get_best_case().model->settings); index-- > 0;) {
    search.try_change([&](Case& candidate) {
      candidate.model->settings.erase(candidate.model->settings.begin() + index);
    });
  }
  for (const ModelField& number : kModelFields) {
    search.minimize_number(
        number.min_value, (*search.get_best_case().model).*number.value,
        [&](Case& candidate, uint64_t value) { (*candidate.model).*number.value = value; });
  }
  for (size_t index = 0; index < search.get_best_case().model->requests.size(); ++index) {
    shrink_request(search, index);
  }
}

}  // namespace temper::fuzz
