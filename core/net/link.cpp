#include "net/link.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <system_error>

#include "net/socket.h"

namespace viceroy::net {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kChunk = std::size_t{64} << 10;
constexpr std::size_t kMaxUnclaimedFds = 16;

std::string last_error() { return std::generic_category().message(errno); }

void check_access(bool local, const Limits& limits) {
  if (!local && !limits.tls && !limits.open) throw std::invalid_argument("a network link needs credentials");
}

}  // namespace

Link::Link(Loop& loop, Fd socket, Limits limits)
    : loop_(loop), limits_(std::move(limits)), decoder_(limits_.max_frame), socket_(std::move(socket)) {}

std::shared_ptr<Link> Link::adopt(Loop& loop, Fd socket, Limits limits) {
  auto link = std::make_shared<Link>(loop, std::move(socket), std::move(limits));
  link->watch_ = loop.watch(link->socket_.get(), {[link](std::uint32_t events) { link->on_ready(events); },
                                                  [link] { link->finish(""); }});
  return link;
}

std::shared_ptr<Link> Link::connect(Loop& loop, const std::string& address, Limits limits) {
  const bool local = !address.starts_with("tcp://");
  check_access(local, limits);
  try {
    auto link = adopt(loop, connect_socket(address), limits);
    if (!local) link->secure(false);
    return link;
  } catch (const std::system_error& error) {
    auto link = adopt(loop, Fd(), std::move(limits));
    link->broken_ = error.what();
    return link;
  }
}

void Link::secure(bool accepting) {
  const std::scoped_lock lock(mutex_);
  if (!limits_.tls) return;
  enqueue(tls_.emplace(*limits_.tls, accepting).take_output());
  write_queue();
}

std::string Link::decrypt(std::string_view bytes) {
  const std::scoped_lock lock(mutex_);
  try {
    std::string plain = tls_->read(bytes);
    enqueue(tls_->take_output());
    if (!blocked_) write_queue();
    return plain;
  } catch (const Malformed&) {
    // OpenSSL sends no alert to a peer that does not speak TLS at all. Without one, that peer would keep
    // dialling.
    const std::string alert = tls_->take_output();
    enqueue(alert.empty() ? std::string_view("\x15\x03\x03\x00\x02\x02\x28", 7) : alert);
    write_queue();
    throw;
  }
}

void Link::start(Handlers handlers) {
  const std::scoped_lock lock(mutex_);
  if (finished_ || closing_) return;
  handlers_ = std::move(handlers);
  started_ = true;
  if (!socket_) return loop_.post([self = shared_from_this(), reason = broken_] { self->finish(reason); });
  update_interest();
}

bool Link::send(const Frame& frame) {
  const std::size_t size = frame.head.size() + frame.body.size();
  if (size > limits_.max_frame) {
    throw std::length_error("a frame of " + std::to_string(size) + " bytes is over the limit of " +
                            std::to_string(limits_.max_frame));
  }
  const auto prefix = static_cast<std::uint32_t>(size);
  std::array parts{std::string_view(reinterpret_cast<const char*>(&prefix), sizeof prefix), frame.head,
                   frame.body};
  const std::scoped_lock lock(mutex_);
  if (finished_ || closing_ || !broken_.empty()) return false;
  if (queued_ + size > limits_.max_queued) {
    break_off("the peer left " + std::to_string(queued_) + " bytes unread");
    shutdown(socket_.get(), SHUT_RDWR);
    return false;
  }
  if (tls_) {
    tls_->write(std::string(parts[0]).append(frame.head).append(frame.body));
    enqueue(tls_->take_output());
  } else {
    std::size_t sent = 0;
    if (queue_.empty() && !frame.hold) {
      if (!frame.attached && outlet_.pass(bytes_sent_, parts)) return true;
      const int attached = frame.attached ? frame.attached->get() : -1;
      const ssize_t count = send_bytes(socket_.get(), parts, attached, MSG_DONTWAIT);
      if (count < 0 && errno != EAGAIN) {
        break_off(last_error());
        return false;
      }
      sent = std::max<ssize_t>(0, count);
      bytes_sent_ += sent;
      if (sent == sizeof prefix + size) return true;
    }
    if (frame.attached && sent == 0) queue_.push_back({.attached = frame.attached});
    for (const std::string_view part : parts) {
      const std::size_t skipped = std::min(sent, part.size());
      enqueue(part.substr(skipped));
      sent -= skipped;
    }
  }
  if (!blocked_ && (!frame.hold || queued_ >= kChunk)) write_queue();
  return broken_.empty();
}

void Link::enqueue(std::string_view bytes) {
  if (bytes.empty()) return;
  if (queue_.empty() || queue_.back().bytes.size() >= kChunk) queue_.emplace_back();
  queue_.back().bytes += bytes;
  queued_ += bytes.size();
}

void Link::flush() {
  const std::scoped_lock lock(mutex_);
  if (!finished_ && !blocked_) write_queue();
}

std::size_t Link::queued() const {
  const std::scoped_lock lock(mutex_);
  return queued_;
}

void Link::write_queue() {
  blocked_ = false;
  while (!queue_.empty()) {
    Chunk& chunk = queue_.front();
    const std::string_view rest = std::string_view(chunk.bytes).substr(chunk.sent);
    const int attached = chunk.attached ? chunk.attached->get() : -1;
    const ssize_t count = send_bytes(socket_.get(), {&rest, 1}, attached, MSG_DONTWAIT);
    if (count < 0) {
      blocked_ = errno == EAGAIN;
      if (!blocked_) break_off(last_error());
      break;
    }
    chunk.attached.reset();
    chunk.sent += count;
    queued_ -= count;
    bytes_sent_ += count;
    if (chunk.sent == chunk.bytes.size()) queue_.pop_front();
  }
  update_interest();
}

// Stops writing. Reading goes on to the end of the stream, because a peer that has gone may have said why.
void Link::break_off(std::string reason) {
  broken_ = std::move(reason);
  queue_.clear();
  queued_ = 0;
  blocked_ = false;
  shutdown(socket_.get(), SHUT_RD);
}

void Link::update_interest() {
  if (socket_) loop_.want(watch_, (started_ && !closing_ ? +EPOLLIN : 0U) | (blocked_ ? +EPOLLOUT : 0U));
}

void Link::close() {
  const std::scoped_lock lock(mutex_);
  if (finished_ || std::exchange(closing_, true)) return;
  write_queue();
  loop_.after(queue_.empty() ? 0s : 5s, [self = shared_from_this()] { self->finish(""); });
}

void Link::on_ready(std::uint32_t events) {
  std::unique_lock lock(mutex_);
  if (finished_) return;
  if (blocked_) write_queue();
  const bool flushed = closing_ && queue_.empty();
  lock.unlock();
  if (flushed) return finish("");
  if ((events & ~EPOLLOUT) != 0) read_some();
}

void Link::drain() {
  while (read_some()) {
  }
}

bool Link::is_open() const {
  const std::scoped_lock lock(mutex_);
  return started_ && !closing_ && !finished_;
}

bool Link::read_some() {
  if (inlet_) deliver(inlet_->close());
  if (!is_open()) return false;
  std::array<char, kChunk> buffer;
  Fd attached;
  const ssize_t count = receive_bytes(socket_.get(), buffer, attached, MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return false;
  if (count <= 0) {
    finish(count < 0                   ? last_error()
           : decoder_.between_frames() ? "closed by the peer"
                                       : "closed by the peer in the middle of a frame");
    return false;
  }
  bytes_read_ += count;
  if (attached) received_.push_back(std::move(attached));
  return deliver({buffer.data(), static_cast<std::size_t>(count)});
}

bool Link::deliver(std::string_view bytes) {
  try {
    if (received_.size() > kMaxUnclaimedFds) throw Malformed("descriptors that no frame asked for");
    decoder_.feed(tls_ ? decrypt(bytes) : bytes, [&](std::string_view frame) {
      if (is_open()) handlers_.on_frame(frame);
    });
  } catch (const Malformed& error) {
    finish(std::string("malformed frame: ") + error.what());
    return false;
  }
  return true;
}

std::optional<FastSlot::Key> Link::make_fast_slot() {
  if (inlet_ || !inlet_.emplace(FastSlot::create())) return std::nullopt;
  return inlet_->key();
}

void Link::use_fast_slot(FastSlot::Key key) {
  const std::scoped_lock lock(mutex_);
  outlet_ = FastSlot::attach(key);
}

void Link::poll_fast_slot(bool more) {
  loop_.run([&] {
    if (!inlet_ || !*inlet_) return;
    if (!more || inlet_->is_full()) {
      deliver(inlet_->close());
    } else if (!inlet_->is_open()) {
      inlet_->open(bytes_read_);
    }
  });
}

Fd Link::take_fd() {
  if (received_.empty()) throw Malformed("a descriptor is missing");
  Fd fd = std::move(received_.front());
  received_.pop_front();
  return fd;
}

// An empty reason means that nobody is to be told.
void Link::finish(const std::string& reason) {
  const auto self = shared_from_this();
  std::unique_lock lock(mutex_);
  if (std::exchange(finished_, true)) return;
  const bool tell = !closing_ && !reason.empty();
  const std::string first_cause = broken_.empty() ? reason : broken_;
  const Handlers handlers = std::exchange(handlers_, {});
  loop_.unwatch(watch_);
  socket_.reset();
  queue_.clear();
  queued_ = 0;
  outlet_ = {};
  lock.unlock();
  inlet_ = FastSlot();
  received_.clear();
  if (tell && handlers.on_close) handlers.on_close(first_cause);
}

Listener::Listener(Loop& loop, const std::string& address, OnAccept on_accept, Limits limits)
    : Listener(loop, listen_socket(address), address, std::move(on_accept), std::move(limits)) {}

Listener::Listener(Loop& loop, Fd socket, std::string address, OnAccept on_accept, Limits limits)
    : loop_(loop),
      socket_(std::move(socket)),
      address_(std::move(address)),
      on_accept_(std::move(on_accept)),
      limits_(std::move(limits)) {
  check_access(is_local(socket_.get()), limits_);
  address_ = with_bound_port(address_, socket_.get());
  watch_ = loop.watch(socket_.get(), {[this](std::uint32_t) { accept_one(); }});
  loop_.want(watch_, EPOLLIN);
}

Listener::~Listener() {
  loop_.run([this] { loop_.unwatch(watch_); });
}

void Listener::accept_one() {
  Fd socket(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket && (errno == EMFILE || errno == ENFILE)) {
    // The connection stays in the backlog, so without this pause it would make the loop spin.
    loop_.want(watch_, 0);
    loop_.after(100ms, [&loop = loop_, watch = watch_] { loop.want(watch, EPOLLIN); });
  }
  const bool local = is_local(socket_.get());
  if (!socket || (local && !same_user(socket.get()))) return;
  if (!local) send_without_delay(socket.get());
  auto link = Link::adopt(loop_, std::move(socket), limits_);
  if (!local) link->secure(true);
  on_accept_(std::move(link));
}

}  // namespace viceroy::net
