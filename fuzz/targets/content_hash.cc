#include "fuzz/targets/content_hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <filesystem>
#include <fstream>

#include "runtime/base/error.h"
#include "runtime/base/file.h"

namespace temper::fuzz {
namespace {

namespace fs = std::filesystem;

void add_mapped_files(const fs::path& process_directory, std::set<std::string>& paths) {
  std::ifstream mappings(process_directory / "maps");
  // A line is "ADDRESSES rwxp OFFSET DEVICE INODE PATH".
  for (std::string line; std::getline(mappings, line);) {
    const size_t path_offset = line.find('/');
    if (path_offset == std::string::npos || line[line.find(' ') + 3] != 'x') continue;
    if (std::string path = line.substr(path_offset); is_file(path)) paths.insert(std::move(path));
  }
}

void add_command_line_files(const fs::path& process_directory, std::set<std::string>& paths) {
  std::ifstream command_line(process_directory / "cmdline");
  for (std::string argument; std::getline(command_line, argument, '\0');) {
    std::error_code error;
    const fs::path path = fs::canonical(process_directory / "cwd" / argument, error);
    if (error || !is_file(path)) continue;
    paths.insert(path);
    if (path.extension() != ".py") continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(path.parent_path(), error)) {
      if (entry.path().extension() == ".py" && is_file(entry.path())) paths.insert(entry.path());
    }
  }
}

std::string format_hash(XXH128_hash_t hash) {
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string hash_file(const std::string& path) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_128bits_reset(&state);
  try {
    read_file_in_chunks(path, [&](std::string_view chunk) {
      XXH3_128bits_update(&state, chunk.data(), chunk.size());
    });
  } catch (const Error&) {
    XXH3_128bits_reset(&state);
  }
  return format_hash(XXH3_128bits_digest(&state));
}

}  // namespace

std::set<std::string> find_code_files(std::span<const pid_t> process_ids) {
  std::set<std::string> paths;
  for (const pid_t process_id : process_ids) {
    const fs::path process_directory = fmt::format("/proc/{}", process_id);
    add_mapped_files(process_directory, paths);
    add_command_line_files(process_directory, paths);
  }
  return paths;
}

std::string compute_content_hash(std::string_view text, const std::set<std::string>& paths) {
  std::set<std::string> file_hashes;
  for (const std::string& path : paths) file_hashes.insert(hash_file(path));
  std::string combined(text);
  for (const std::string& file_hash : file_hashes) combined += file_hash;
  return format_hash(XXH3_128bits(combined.data(), combined.size()));
}

}  // namespace temper::fuzz
