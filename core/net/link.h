// Ordered frames in both directions. A link stays alive until it is closed, by either end or by the
// end of its loop, whether or not anyone holds it; after that it is harmless to use.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "net/fast_slot.h"
#include "net/frame.h"
#include "net/loop.h"
#include "net/tls.h"

namespace viceroy::net {

struct Limits {
  std::size_t max_frame = std::size_t{64} << 20;
  std::size_t max_queued = std::size_t{256} << 20;  // A peer that falls this far behind is cut off.
  // A tcp:// link needs one of these, or making it throws std::invalid_argument.
  std::shared_ptr<const TlsContext> tls;
  bool open = false;  // Admit anyone, and encrypt nothing.
};

using SharedFd = std::shared_ptr<const Fd>;

class Link : public std::enable_shared_from_this<Link> {
 public:
  // Both run as handlers of the loop, never inside a call to the link, and are dropped when it closes.
  struct Handlers {
    // The bytes last only for the call. Throwing Malformed closes this link.
    std::function<void(std::string_view frame)> on_frame;
    // Once, after the last frame, unless this end called close() first.
    std::function<void(const std::string& reason)> on_close;
  };

  // A frame in two parts, to save joining them.
  struct Frame {
    std::string_view head;
    std::string_view body;
    SharedFd attached;  // Local links only. The receiver claims it with take_fd().
    bool hold = false;  // Leave it queued until the next send or flush(), to share a system call.
  };

  static std::shared_ptr<Link> adopt(Loop& loop, Fd socket, Limits limits = {});
  // A peer that cannot be reached shows as on_close. A bad address throws std::invalid_argument.
  static std::shared_ptr<Link> connect(Loop& loop, const std::string& address, Limits limits = {});

  // Nothing is read before this.
  void start(Handlers handlers);

  // From any thread; never blocks. False if the link is closed. Throws std::length_error past max_frame.
  bool send(std::string_view frame) { return send(Frame{.head = frame}); }
  bool send(const Frame& frame);
  void flush();
  std::size_t queued() const;

  // Stops the handlers, and ends the link once what was sent has left, or after five seconds.
  void close();

  // For handlers only. The descriptor that came with this frame; throws Malformed if none did.
  Fd take_fd();
  // For handlers of other links only. Delivers all that has arrived, now.
  void drain();

  // For handlers of a local link only. The receiver makes a fast slot, once, and gets the key to the sender.
  std::optional<FastSlot::Key> make_fast_slot();
  void use_fast_slot(FastSlot::Key key);
  // For a spinning thread, never a handler. Delivers any frame in the fast slot. `more` holds the slot open,
  // so the caller must call again without it before it sleeps, or a frame there would wake nobody.
  void poll_fast_slot(bool more);

  Link(Loop& loop, Fd socket, Limits limits);  // Use adopt or connect.

 private:
  struct Chunk {
    std::string bytes;
    SharedFd attached;  // Leaves with the first byte.
    std::size_t sent = 0;
  };

  friend class Listener;
  void secure(bool accepting);
  std::string decrypt(std::string_view bytes);
  void on_ready(std::uint32_t events);
  bool is_open() const;
  bool read_some();
  bool deliver(std::string_view bytes);
  void finish(const std::string& reason);
  // These need the mutex.
  void enqueue(std::string_view bytes);
  void write_queue();
  void break_off(std::string reason);
  void update_interest();

  Loop& loop_;
  const Limits limits_;

  // Touched only by the loop's handlers, once started.
  Handlers handlers_;
  FrameDecoder decoder_;
  std::deque<Fd> received_;
  std::optional<FastSlot> inlet_;
  std::uint64_t bytes_read_ = 0;

  mutable std::mutex mutex_;
  Fd socket_;
  Loop::Watch watch_{};
  std::optional<TlsStream> tls_;
  std::deque<Chunk> queue_;
  std::size_t queued_ = 0;
  FastSlot outlet_;
  std::uint64_t bytes_sent_ = 0;
  std::string broken_;  // Why nothing more can be written.
  bool started_ = false;
  bool blocked_ = false;
  bool closing_ = false;
  bool finished_ = false;
};

// Accepts links, local ones only from this user, until it is destroyed, which must happen before its loop is.
class Listener {
 public:
  using OnAccept = std::function<void(std::shared_ptr<Link>)>;

  // Throws if the address is bad or taken. `on_accept` starts or closes each link.
  Listener(Loop& loop, const std::string& address, OnAccept on_accept, Limits limits = {});
  Listener(Loop& loop, Fd socket, std::string address, OnAccept on_accept, Limits limits = {});
  ~Listener();

  // With the port that was chosen, if 0 was asked for.
  const std::string& address() const { return address_; }

 private:
  void accept_one();

  Loop& loop_;
  Fd socket_;
  std::string address_;
  OnAccept on_accept_;
  Limits limits_;
  Loop::Watch watch_{};
};

}  // namespace viceroy::net
