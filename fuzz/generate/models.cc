#include "fuzz/generate/models.h"

#include "fuzz/generate/random_choices.h"
#include "runtime/quantize/mix.h"

namespace temper::fuzz {
namespace {

uint64_t draw_uniform(Random& random, uint64_t low, uint64_t high) {
  return low + random.next_below(high - low + 1);
}

uint64_t draw_log_uniform_count(Random& random, uint64_t low, uint64_t high) {
  return draw_log_uniform(random, static_cast<int64_t>(low), static_cast<int64_t>(high));
}

// Mixtral has Llama's name, and differs in having experts.
void draw_architecture(Random& random, std::initializer_list<const char*> names, ModelCase& model) {
  model.architecture = pick_one(random, names);
  const bool is_mixtral = model.architecture == "mixtral";
  if (is_mixtral) model.architecture = "llama";
  if (!is_mixtral && model.architecture != "qwen3moe" && model.architecture != "gpt-oss") return;
  model.expert_count =
      random.next_bool(0.3) ? draw_uniform(random, 10, 20) : draw_log_uniform_count(random, 1, 9);
  model.used_expert_count =
      draw_log_uniform_count(random, 1, std::min<uint64_t>(model.expert_count, 9));
  if (random.next_bool(0.5)) model.host_expert_layer_count = draw_uniform(random, 1, 2);
}

// A quantization mix falls back to a type whose block size divides the row length, so the
// dimensions must be multiples of the requested type's block size.
void draw_dimensions(Random& random, ModelCase& model) {
  const uint64_t block_size = get_block_size(find_mix(model.type).base);
  const auto draw_dimension = [&] {
    return block_size == 1 ? 8 * draw_uniform(random, 1, 5)
                           : block_size * draw_uniform(random, 1, block_size > 32 ? 1 : 2);
  };
  model.hidden_size = draw_dimension();
  model.intermediate_size = draw_dimension();
  model.kv_head_count = draw_uniform(random, 1, 2);
  model.group_size = draw_uniform(random, 1, 3);
  model.head_dim = pick_one<uint64_t>(random, {4, 8, 8, 16, 24, 32, 32, 64});
  // Experts in blocks of 256 are slow to check.
  if (block_size > 32) model.expert_count = std::min<uint64_t>(model.expert_count, 3);
  model.vocabulary_size += random.next_below(150);
  // Only every sixth layer of Gemma 3 attends beyond the sliding window.
  const bool is_deep = block_size <= 32 && model.architecture == "gemma3" && random.next_bool(0.3);
  model.layer_count =
      is_deep ? draw_uniform(random, 6, 7) : draw_uniform(random, 1, block_size > 32 ? 1 : 3);
}

void draw_load_options(Random& random, ModelCase& model) {
  model.window_size = draw_log_uniform_count(random, 1, 12);
  model.context_length = random.next_bool(0.1) ? draw_log_uniform_count(random, 64, 1024)
                                               : draw_log_uniform_count(random, 2, 40);
  model.sequence_count = draw_uniform(random, 1, 4);
  model.batch_size = draw_log_uniform_count(random, 1, 40);
  model.page_size = pick_one<uint64_t>(random, {1, 2, 3, 4, 8, 16, 32});
  if (random.next_bool(0.3)) model.gpu_layer_count = random.next_below(model.layer_count + 2);
  if (random.next_bool(0.15)) model.part_count = draw_uniform(random, 1, 3);
}

ElementType draw_cache_type(Random& random, const ModelCase& model) {
  const bool fits_blocks = model.head_dim % get_block_size(ElementType::q8_0) == 0;
  if (fits_blocks && random.next_bool(0.4)) return ElementType::q8_0;
  return pick_one(random,
                  {ElementType::f16, ElementType::f16, ElementType::bf16, ElementType::f32});
}

std::vector<int64_t> draw_tokens(Random& random, uint64_t count, uint64_t vocabulary_size) {
  std::vector<int64_t> tokens(count);
  for (int64_t& token : tokens) token = static_cast<int64_t>(random.next_below(vocabulary_size));
  return tokens;
}

TraceRequest draw_request(Random& random, const ModelCase& model) {
  const uint64_t capacity = std::min<uint64_t>(model.context_length, 40);
  TraceRequest request{.delay_step_count =
                           random.next_bool(0.5) ? 0 : draw_log_uniform_count(random, 1, 30)};
  if (random.next_bool(0.5)) {
    request.prefix_token_count = random.next_below(capacity);
  } else if (!model.requests.empty() && random.next_bool(0.6)) {
    request.prompt = random.choose(model.requests).prompt;
    request.prompt.resize(random.next_below(request.prompt.size() + 1));
  }
  const uint64_t used_count =
      std::min(capacity, request.prefix_token_count + request.prompt.size());
  // Occasionally the prompt fills the context or exceeds it by one token.
  const uint64_t added_count =
      random.next_bool(0.1)
          ? capacity - used_count + random.next_below(2)
          : draw_log_uniform_count(random, 1, capacity - used_count + 1) - random.next_below(2);
  const std::vector<int64_t> added = draw_tokens(random, added_count, model.vocabulary_size);
  request.prompt.insert(request.prompt.end(), added.begin(), added.end());
  if (random.next_bool(0.01)) request.prompt.push_back(static_cast<int64_t>(model.vocabulary_size));

  request.max_tokens = draw_log_uniform_count(random, 1, 24) - (random.next_bool(0.05) ? 1 : 0);
  if (random.next_bool(0.2))
    request.cancel_after_step_count = draw_log_uniform_count(random, 1, 16) - 1;
  // The output is random text, so only short stop strings match; using many makes a match likely.
  for (uint64_t stop_count = random.next_bool(0.3) ? draw_log_uniform_count(random, 1, 40) : 0;
       stop_count > 0; --stop_count) {
    std::string& stop = request.stop_strings.emplace_back(draw_uniform(random, 1, 2), ' ');
    for (char& letter : stop) letter = static_cast<char>(random.next_in_range(' ', '~'));
  }
  return request;
}

void draw_requests(Random& random, uint64_t count, ModelCase& model) {
  while (model.requests.size() < count) model.requests.push_back(draw_request(random, model));
}

// Draws prompts that diverge from a common prefix at any position, so that sequences share pages
// and then copy them.
void draw_branching_requests(Random& random, ModelCase& model) {
  model.context_length = draw_uniform(random, 24, 40);
  model.sequence_count = draw_uniform(random, 2, 3);
  model.page_size = draw_uniform(random, 2, 6);
  const std::vector<int64_t> common_prefix =
      draw_tokens(random, draw_uniform(random, 4, 14), model.vocabulary_size);
  draw_requests(random, draw_uniform(random, 4, 10), model);
  for (TraceRequest& request : model.requests) {
    request.prefix_token_count = 0;
    request.prompt.assign(
        common_prefix.begin(),
        common_prefix.begin() + random.next_in_range(2, std::ssize(common_prefix)));
    request.prompt.push_back(static_cast<int64_t>(random.next_below(model.vocabulary_size)));
  }
}

}  // namespace

bool is_encoder(const ModelCase& model) { return model.architecture.ends_with("bert"); }

ModelCase draw_model(Random& random) {
  ModelCase model;
  draw_architecture(random,
                    {"llama", "llama", "mixtral", "gemma2", "gemma3", "gemma3", "qwen2", "qwen3",
                     "qwen3moe", "phi3", "gpt-oss", "bert", "nomic-bert"},
                    model);
  model.type = random.next_bool(0.4) ? pick_one(random, {"f32", "f16", "bf16", "q8_0"})
                                     : random.choose(list_mixes()).name;
  model.has_tied_embeddings = random.next_bool(0.5);
  draw_dimensions(random, model);
  draw_load_options(random, model);
  if (is_encoder(model)) {
    // The head count must divide the hidden size, and the entire context is one batch.
    model.has_tied_embeddings = true;
    model.group_size = 1;
    model.head_dim = model.hidden_size / model.kv_head_count;
    model.context_length = std::min<uint64_t>(model.context_length, 64);
  }
  model.cache_type = draw_cache_type(random, model);
  model.verified_token_count = draw_log_uniform_count(random, 1, model.hidden_size > 64 ? 4 : 20);
  if (random.next_bool(0.4)) {
    model.corruption = static_cast<ModelCorruption>(
        draw_uniform(random, 1, static_cast<uint64_t>(kLastModelCorruption)));
    model.corruption_index = draw_log_uniform_count(random, 1, kMaxModelFieldValue) - 1;
  }
  if (!is_encoder(model) && model.corruption != ModelCorruption::none)
    draw_requests(random, 1, model);
  return model;
}

ModelCase draw_served_model(Random& random) {
  ModelCase model;
  draw_architecture(random,
                    {"llama", "mixtral", "gemma2", "gemma3", "gemma3", "gemma3", "qwen2", "qwen3",
                     "qwen3moe", "phi3", "gpt-oss"},
                    model);
  draw_dimensions(random, model);
  draw_load_options(random, model);
  if (random.next_bool(0.1)) model.cache_type = draw_cache_type(random, model);
  if (random.next_bool(0.3)) {
    draw_branching_requests(random, model);
  } else {
    draw_requests(random, draw_log_uniform_count(random, 1, 12), model);
  }
  return model;
}

void mutate_model(Random& random, ModelCase& model) {
  std::vector<TraceRequest>& requests = model.requests;
  if (is_encoder(model) || random.next_bool(0.3)) {
    draw_load_options(random, model);
  } else if (requests.empty() || random.next_bool(0.6)) {
    draw_requests(random, requests.size() + 1, model);
  } else {
    requests.erase(requests.begin() + static_cast<ptrdiff_t>(random.next_below(requests.size())));
  }
}

}  // namespace temper::fuzz
