// Checks the simulator's instruction table against NVIDIA's assembler. TEMPER_PTXAS is a
// colon-separated list of assemblers; the default is ptxas on PATH.
#include "runtime/gpu/sim/device_model.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <sstream>

#include "runtime/base/file.h"
#include "runtime/gpu/kernels/probe.h"

namespace temper::gpu::sim {
namespace {

using kernels::Intrinsic;

constexpr int kIntrinsicCount = static_cast<int>(kernels::kLastIntrinsic) + 1;
constexpr int kFirstLine = 4;

constexpr std::string_view kOperands[kIntrinsicCount] = {
    "{f0,f1,f2,f3,f4,f5,f6,f7}, {r0,r1}, {r2,r3}, {f0,f1,f2,f3,f4,f5,f6,f7}",
    "{f0,f1,f2,f3}, {r0,r1}, {r2}, {f0,f1,f2,f3}",
    "{f0,f1,f2,f3}, {r0,r1,r2,r3}, {r4,r5}, {f0,f1,f2,f3}",
    "{f0,f1,f2,f3}, {r0,r1,r2,r3}, {r4,r5}, {f0,f1,f2,f3}",
    "{f0,f1,f2,f3}, {r0,r1,r2,r3}, {r4,r5}, {f0,f1,f2,f3}",
    "{r0,r1}, {r2}, {r3}, {r0,r1}",
    "{r0,r1,r2,r3}, {r4,r5}, {r6}, {r0,r1,r2,r3}",
    "r0, r1, 1, 31, -1",
    "f0, h0",
    "h0, f0",
    "r0, r1, r2, r3",
    "r0, f0",
    "r0, f0, f1",
    "{r0,r1,r2,r3}, [r4]",
    "{r0,r1,r2,r3}, [r4]",
    "[r0], [d0], 4, r1; cp.async.wait_all",
    "[r0], [d0], 16, r1; cp.async.wait_all"};

std::string run_command(const std::string& command) {
  std::string output;
  // NOLINTNEXTLINE(bugprone-command-processor): the test writes the command itself.
  const std::unique_ptr<FILE, int (*)(FILE*)> pipe(popen(("exec 2>&1; " + command).c_str(), "r"),
                                                   pclose);
  for (int character = 0; pipe && (character = std::fgetc(pipe.get())) != EOF;)
    output += static_cast<char>(character);
  return output;
}

// Returns the targets that `ptxas` supports: "75", "90a", ...
std::set<std::string> get_targets(const std::string& ptxas) {
  const std::string help = run_command(ptxas + " --help");
  std::set<std::string> targets;
  for (size_t offset = help.find("'sm_"); offset != std::string::npos;
       offset = help.find("'sm_", offset + 1)) {
    targets.insert(help.substr(offset + 4, help.find('\'', offset + 1) - offset - 4));
  }
  return targets;
}

// Returns the output of `ptxas`, which ends with "assembled" on success.
std::string assemble(const std::string& ptxas, const std::string& target, const std::string& ptx) {
  const TemporaryDirectory directory;
  write_file_atomically(directory / "probe.ptx", ptx);
  return run_command(fmt::format("{} -arch sm_{} {} -o {} && echo assembled", ptxas, target,
                                 directory / "probe.ptx", directory / "probe.cubin"));
}

// Reads the assembler's PTX version from its error message for an unsupported version.
std::string get_newest_ptx_version(const std::string& ptxas) {
  const std::string error_message = assemble(ptxas, "80", ".version 99.0\n.target sm_80\n");
  const size_t start = error_message.find("version is '") + 12;
  return error_message.substr(start, error_message.find('\'', start) - start);
}

// Assembles one instruction per line for `target`, and expects errors on exactly the lines that the
// table says are unsupported.
void check_instructions(const std::string& ptxas, const std::string& version,
                        const std::string& target) {
  std::string ptx = fmt::format(
      ".version {}\n.target sm_{}\n.address_size 64 .entry probe() {{ .reg .b32 r<8>; .reg .f32 "
      "f<8>; .reg .b16 h0; .reg .b64 d0;\n",
      version, target);
  for (int i = 0; i < kIntrinsicCount; ++i)
    ptx += fmt::format("{} {};\n", get_instruction(static_cast<Intrinsic>(i)).ptx, kOperands[i]);
  const std::string output = assemble(ptxas, target, ptx + "}\n");
  bool supports_all = true;
  for (int i = 0; i < kIntrinsicCount; ++i) {
    const Instruction instruction = get_instruction(static_cast<Intrinsic>(i));
    const bool is_rejected =
        output.find(fmt::format("line {}; error", kFirstLine + i)) != std::string::npos;
    EXPECT_EQ(is_rejected, std::stoi(target) < instruction.min_sm_version)
        << instruction.ptx << " on " << target << '\n'
        << output;
    supports_all = supports_all && !is_rejected;
  }
  EXPECT_EQ(output.ends_with("assembled\n"), supports_all) << output;
}

TEST(Instructions, AgreeWithPtxasOnEveryTarget) {
  const char* ptxas_paths = std::getenv("TEMPER_PTXAS");
  if (ptxas_paths == nullptr && get_targets("ptxas").empty())
    GTEST_SKIP() << "ptxas is not installed";
  std::istringstream assemblers(ptxas_paths == nullptr ? "ptxas" : ptxas_paths);
  for (std::string ptxas; std::getline(assemblers, ptxas, ':');) {
    const std::string ptx_version = get_newest_ptx_version(ptxas);
    const std::set<std::string> targets = get_targets(ptxas);
    EXPECT_FALSE(targets.empty()) << ptxas;
    for (const std::string& target : targets) check_instructions(ptxas, ptx_version, target);
    fmt::print("{}: PTX {}, {} targets\n", ptxas, ptx_version, targets.size());
  }
}

}  // namespace
}  // namespace temper::gpu::sim
