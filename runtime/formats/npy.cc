#include "runtime/formats/npy.h"

#include "runtime/base/arithmetic.h"
#include "runtime/base/error.h"
#include "runtime/base/file.h"

namespace temper {
namespace {

std::string_view get_numpy_descriptor(ElementType type) {
  switch (type) {
    case ElementType::f32: return "<f4";
    case ElementType::f16: return "<f2";
    case ElementType::i32: return "<i4";
    case ElementType::boolean: return "|b1";
    case ElementType::bf16:
    case ElementType::f8_e4m3:
    case ElementType::f8_e5m2:
    case ElementType::q4_0... ElementType::q8_activation: break;
  }
  fail(ErrorCode::unsupported, "NumPy has no type for {}", get_name(type));
}

}  // namespace

void write_npy(const std::string& path, const TensorType& type, std::span<const std::byte> bytes) {
  std::string shape;
  for (const int64_t extent : type.shape) shape += fmt::format("{}, ", extent);
  const std::string description =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({})}}",
                  get_numpy_descriptor(type.element), shape);

  // The magic, version 1.0 and a 16-bit length come first, and the data starts at a multiple of 64.
  constexpr size_t kPrefixBytes = 10;
  const size_t header_length = round_up(kPrefixBytes + description.size() + 1, 64) - kPrefixBytes;
  AtomicFile file(path);
  file.write(fmt::format("\x93NUMPY\x01{:c}{:c}{:c}{:<{}}\n", '\0',
                         static_cast<char>(header_length & 255),
                         static_cast<char>(header_length >> 8), description, header_length - 1));
  file.write({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  file.commit();
}

}  // namespace temper
