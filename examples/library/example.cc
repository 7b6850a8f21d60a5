// Multiplies two matrices, and continues a text, on the best devices that the machine has.

#include <array>
#include <iostream>

#include "runtime/engine/engine.h"
#include "runtime/engine/open_model.h"
#include "runtime/rig/rig.h"
#include "runtime/schedule/scheduler.h"

namespace {

using namespace temper;

void multiply_matrices(const Rig& rig) {
  Graph graph;
  const NodeId left = graph.add_leaf(Op::input, {ElementType::f32, {2, 2}});
  const NodeId right = graph.add_leaf(Op::input, {ElementType::f32, {2, 2}});
  const NodeId result = graph.add(Op::dot, {left, right});

  const std::array<float, 4> a = {1, 2, 3, 4};
  const std::array<float, 4> b = {5, 6, 7, 8};
  std::array<float, 4> c{};
  Scheduler scheduler(rig.devices());
  scheduler.run(
      *scheduler.plan(graph),
      {.inputs = {{left, std::as_bytes(std::span(a))}, {right, std::as_bytes(std::span(b))}},
       .outputs = {{result, std::as_writable_bytes(std::span(c))}}});
  std::cout << c[0] << ' ' << c[1] << ' ' << c[2] << ' ' << c[3] << '\n';
}

void generate_text(const Rig& rig, std::string_view name, std::string_view prompt) {
  const ModelFile file = open_model(name);
  const std::unique_ptr<const Tokenizer> tokenizer = load_tokenizer(file);
  Model model(file, rig.devices());
  Engine engine(model, *tokenizer);
  std::optional<Error> error;
  engine.start({.prompt = tokenizer->encode_prompt(prompt, ControlTokens::as_text),
                .sampling = {.seed = 1},
                .max_tokens = 32,
                .on_text = [](std::string_view text) { std::cout << text << std::flush; },
                .on_end = [&](const Ending& ending) { error = ending.error; }});
  while (engine.step()) {
  }
  std::cout << '\n';
  if (error) throw Error(*error);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: example MODEL PROMPT\n";
    return 2;
  }
  try {
    const Rig rig = open_rig(parse_rig("auto"));
    multiply_matrices(rig);
    generate_text(rig, argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
