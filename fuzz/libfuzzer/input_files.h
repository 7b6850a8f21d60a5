// Writes one fuzzer input as the files of a temporary directory, for parsers that read one or more
// files.
#pragma once

#include <fcntl.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "runtime/base/file.h"

namespace temper::fuzz {

// Separates the contents of consecutive files in an input.
inline const std::string kFileSeparator = "\f\f\f\f";

class InputFiles : public TemporaryDirectory {
 public:
  // Writes the parts of `input` to the files `names`, in order. An empty part creates no file,
  // unless it is the last.
  InputFiles(std::string_view input, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) {
      const size_t end = input.find(kFileSeparator);
      if (end > 0) File(*this / name, O_WRONLY | O_CREAT).write(input.substr(0, end));
      if (end == std::string_view::npos) return;
      input.remove_prefix(end + kFileSeparator.size());
    }
  }
};

}  // namespace temper::fuzz
