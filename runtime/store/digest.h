// Incremental hashing, with the algorithms that registries and the Hugging Face hub use.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace temper {

class Digest {
 public:
  static Digest make_sha256();
  // Git's object id for a file of `size` bytes, which the hub reports for small files.
  static Digest make_git_blob_sha1(uint64_t size);

  void update(std::string_view bytes);
  // Returns the hash in lower-case hexadecimal. No bytes may be added afterwards.
  std::string finish();

 private:
  explicit Digest(const char* algorithm);

  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// Returns true if `text` consists of exactly `digit_count` lower-case hexadecimal digits.
inline bool is_hexadecimal(std::string_view text, size_t digit_count) {
  return text.size() == digit_count &&
         text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace temper
