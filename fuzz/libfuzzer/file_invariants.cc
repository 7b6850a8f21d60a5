#include "fuzz/libfuzzer/file_invariants.h"

#include "runtime/base/units.h"
#include "runtime/model/model.h"
#include "runtime/rig/rig.h"

namespace temper::fuzz {
namespace {

template <class... Types>
void read_as(const Metadata& metadata, std::string_view key) {
  (run_allowing_rejection([&] { metadata.find<Types>(key); }), ...);
}

}  // namespace

void read_all_keys_and_tensors(const ModelFile& model) {
  for (const auto& [key, value] : model.get_metadata().get_entries()) {
    read_as<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
            std::vector<std::string_view>>(model.get_metadata(), key);
  }
  run_allowing_rejection([&] { model.check_tensor_types_supported(); });
  for (const StoredTensor& tensor : model.get_tensors()) {
    const SharedBytes bytes = tensor.read();
    check_invariant(bytes.span.size() == tensor.type.get_size_bytes(),
                    "a tensor has the bytes of its type");
    // Mapped bytes beyond the end of the file raise SIGBUS only when they are read.
    if (!bytes.span.empty())
      static_cast<void>(*static_cast<const volatile std::byte*>(&bytes.span.back()));
  }
}

void exercise_tokenizer(const ModelFile& model) {
  constexpr std::string_view kText = "<s>ab  abab\n\xc3\xa9 12\xff b";
  const std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(model);
  for (const ControlTokens control : {ControlTokens::as_text, ControlTokens::parsed}) {
    const std::vector<Token> tokens = tokenizer->encode_prompt(kText, control);
    for (const Token token : tokens)
      check_invariant(token >= 0 && token < tokenizer->size(), "ids are in the vocabulary");
    tokenizer->decode(tokens);
  }
}

void load_and_run_model(const ModelFile& file) {
  const Rig rig = open_rig({}, {.thread_count = 1});
  const ModelOptions options{.context_length = 2, .host_memory_limit = kGiB};
  if (plan_memory(file, rig.devices(), options).requirements.front().get_total_bytes() > 16 * kMiB)
    return;
  Model model(file, rig.devices(), options);
  const Token tokens[] = {0, 0};
  model.forward_in_batches({.tokens = tokens}, [](std::span<const float>) {},
                           {.output_kind = OutputKind::hidden});
}

}  // namespace temper::fuzz
