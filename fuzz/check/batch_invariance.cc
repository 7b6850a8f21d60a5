#include "fuzz/check/batch_invariance.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "fuzz/check/failure.h"
#include "runtime/base/random.h"

namespace temper::fuzz {
namespace {

// Long enough for three of the CPU's attention splits.
constexpr int64_t kMaxCpuTokenCount = 600;
// Enough for the GPU's large-batch kernels. Simulation is slow, so few cases do even that.
constexpr int64_t kMaxGpuTokenCount = 36;
constexpr double kGpuCaseFraction = 0.1;

// Runs a random text through `model`, a few tokens alone and the others in chunks of any length.
RecordedRows record_random_text(Model& model, int64_t max_token_count, Random& random) {
  const int64_t token_count = std::min(model.get_limits().context_length, max_token_count);
  RecordedRows recorded{OutputKind::hidden,
                        generate_tokens(random, token_count, model.get_config().vocabulary_size)};
  model.get_cache().clear(0);
  for (std::span<const Token> rest = recorded.tokens; !rest.empty();) {
    size_t count = random.next_bool(0.5) ? 1 : 1 + random.next_below(rest.size());
    if (model.get_config().is_encoder) count = rest.size();
    model.forward_in_batches({0, rest.first(count), count},
                             [&](std::span<const float> row) { recorded.add_row(row); },
                             {.output_kind = recorded.output_kind});
    rest = rest.subspan(count);
  }
  return recorded;
}

}  // namespace

// FNV-1a over the values' bits. The sign and payload of a NaN are unspecified, so they are ignored.
void RecordedRows::add_row(std::span<const float> row) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const float value : row) {
    hash =
        (hash ^ (std::isnan(value) ? UINT32_MAX : std::bit_cast<uint32_t>(value))) * 0x100000001b3;
  }
  row_hashes.push_back(hash);
}

void check_rows_repeat(Model& model, const RecordedRows& recorded) {
  RecordedRows repeated;
  model.get_cache().clear(0);
  model.forward_in_batches({0, recorded.tokens, recorded.row_hashes.size()},
                           [&](std::span<const float> row) { repeated.add_row(row); },
                           {.output_kind = recorded.output_kind});
  const auto mismatch = std::ranges::mismatch(recorded.row_hashes, repeated.row_hashes).in1;
  if (mismatch == recorded.row_hashes.end()) return;
  throw Failure(Check::batch_invariance,
                fmt::format("the {} of position {} of {} tokens changed with the batching",
                            recorded.output_kind == OutputKind::logits ? "logits" : "hidden state",
                            std::ssize(recorded.tokens) - (recorded.row_hashes.end() - mismatch),
                            recorded.tokens.size()));
}

void check_batch_invariance(const ModelFixture& fixture, const ModelFile& file, Model& model,
                            ModelOptions options, const RigOptions& rig_options,
                            std::span<const RecordedRows> completions) {
  Random random(fixture.test_case.graphs.front().seed, "batch invariance");
  const bool has_gpus = !fixture.rig.get_gpus().empty();
  if (has_gpus && !random.next_bool(kGpuCaseFraction)) return;

  const Rig rig = open_rig(fixture.test_case.rig,
                           {.thread_count = rig_options.thread_count == 1 ? size_t{3} : size_t{1},
                            .instruction_set = rig_options.instruction_set,
                            .ignore_memory_limits = true,
                            .is_deterministic = true,
                            .compiled_capability = rig_options.compiled_capability});
  options.sequence_count = 1;
  options.batch_size = options.logit_row_count = random.choose(std::array{48, 256});
  options.page_size = options.page_size == 32 ? 7 : 32;
  options.lazy_packing = false;
  Model other_model(file, rig.devices(), options);
  if (has_gpus) {
    return check_rows_repeat(other_model,
                             record_random_text(other_model, kMaxGpuTokenCount, random));
  }
  for (const RecordedRows& completion : completions) check_rows_repeat(other_model, completion);
  check_rows_repeat(other_model, record_random_text(model, kMaxCpuTokenCount, random));
}

}  // namespace temper::fuzz
