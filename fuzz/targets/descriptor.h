// Owned file descriptors for communicating with child processes.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "runtime/base/file.h"

namespace temper::fuzz {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close_now(); }

  int get_number() const { return number_; }

  void close_now() {
    if (number_ >= 0) close(number_);
    number_ = -1;
  }

 private:
  int number_;
};

// A connected pair of sockets. Unlike a pipe, it can be written without raising SIGPIPE.
struct SocketPair {
  static SocketPair create() {
    std::array<int, 2> numbers{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, numbers.data()) != 0) {
      throw_file_error("create", "a socket pair");
    }
    return {Descriptor(numbers[0]), Descriptor(numbers[1])};
  }

  Descriptor parent_end;
  Descriptor child_end;
};

}  // namespace temper::fuzz
