// A page that the two ends of a local link share. While the receiver spins, it holds the fast slot open, and
// a small frame passes with no system call. At all other times the socket carries it, and wakes the receiver.
//
// An open slot holds the count of bytes that the receiver has read from the socket. The sender uses it only
// if that is all it has sent, and the receiver closes it before it reads more. So frames stay in order.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/wire.h"

namespace viceroy::net {

class FastSlot {
 public:
  // Names a System V segment. A descriptor would break the link of a receiver that has run out of those.
  struct Key {
    std::int32_t id = 0;
    std::uint64_t token = 0;
    VICEROY_FIELDS(id, token)
  };

  // Both give a fast slot that is false if the system refuses.
  static FastSlot create();
  static FastSlot attach(Key key);
  explicit operator bool() const { return page_ != nullptr; }
  Key key() const { return key_; }

  // For the sender. False if the frame must take the socket.
  bool pass(std::uint64_t bytes_sent, std::span<const std::string_view> parts);

  // For the receiver.
  void open(std::uint64_t bytes_read);
  bool is_open() const { return open_; }
  bool is_full() const;
  std::string close();  // Returns the frame that the sender has left in it, if any.

 private:
  struct Page;
  struct Detach {
    void operator()(Page* page) const;
  };

  std::unique_ptr<Page, Detach> page_;
  Key key_;
  bool open_ = false;
};

}  // namespace viceroy::net
