#include "runtime/store/digest.h"

#include <openssl/evp.h>

#include <array>
#include <span>

#include "runtime/base/error.h"

namespace temper {

Digest::Digest(const char* algorithm) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (!context_ || EVP_DigestInit(context_.get(), EVP_get_digestbyname(algorithm)) != 1) {
    fail(ErrorCode::unsupported, "OpenSSL does not provide {}", algorithm);
  }
}

Digest Digest::make_sha256() { return Digest("SHA256"); }

Digest Digest::make_git_blob_sha1(uint64_t size) {
  Digest digest("SHA1");
  digest.update(fmt::format("blob {}{}", size, '\0'));
  return digest;
}

void Digest::update(std::string_view bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
}

std::string Digest::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned size = 0;
  EVP_DigestFinal(context_.get(), bytes.data(), &size);
  std::string text;
  for (const unsigned char byte : std::span(bytes).first(size)) text += fmt::format("{:02x}", byte);
  return text;
}

}  // namespace temper
