// How threads take messages from a node, and wait for them.
#include "actor/node.h"

namespace viceroy::actor {
namespace {

using namespace std::chrono_literals;

const std::shared_ptr<Notifier>& thread_notifier() {
  thread_local std::shared_ptr<Notifier> notifier;
  thread_local unsigned born = 0;
  if (std::exchange(born, generation()) != generation() || !notifier) notifier = std::make_shared<Notifier>();
  return notifier;
}

}  // namespace

std::shared_ptr<Queue> Node::open_channel() {
  const std::shared_ptr<Queue> channel(new Queue, [this](Queue* dropped) {
    if (dropped->born != generation()) return;
    const std::unique_ptr<Queue> owned(dropped);
    const std::scoped_lock lock(mutex_);
    channels_.erase(dropped->id);
    for (const Message& message : dropped->messages) taken(message);
  });
  const std::scoped_lock lock(mutex_);
  channel->id = ++last_port_;
  channels_[channel->id] = channel.get();
  return channel;
}

std::shared_ptr<Queue> Node::mailbox(MeshId actor) {
  const std::scoped_lock lock(mutex_);
  const auto found = mailboxes_.find(actor);
  return found == mailboxes_.end() ? nullptr : found->second;
}

std::optional<Message> Node::pop(Queue& queue, std::size_t want) {
  const std::scoped_lock lock(mutex_);
  if (!queue.ready(want)) return std::nullopt;
  std::deque<Message>& source = queue.urgent.empty() ? queue.messages : queue.urgent;
  Message message = std::move(source.front());
  source.pop_front();
  taken(message);
  message.popped = net::Clock::now();
  return message;
}

std::size_t Node::depth(const Queue& queue) {
  const std::scoped_lock lock(mutex_);
  return queue.messages.size();
}

void Node::push_urgent(Queue& queue, Kind kind, std::string bytes) {
  const std::scoped_lock lock(mutex_);
  queue.urgent.push_back({{kind}, self_, std::move(bytes)});
  queue.notify();
}

std::vector<Message> Node::replies(const Call& call, std::size_t first, std::size_t count) {
  const std::scoped_lock lock(mutex_);
  if (first + count > call.replies.size()) return {call.aborted.value()};
  const auto begin = call.replies.begin() + static_cast<std::ptrdiff_t>(first);
  return {begin, begin + static_cast<std::ptrdiff_t>(count)};
}

bool Node::wait(Waitable& waitable, std::size_t want, Duration timeout, bool read) {
  std::unique_lock lock(mutex_);
  if (waitable.ready(want)) return true;
  if (timeout <= 0s) return false;
  release_held();
  const auto& notifier = thread_notifier();
  notifier->reset();
  waitable.waiters.push_back({notifier, 0, want});
  const auto likely = last_link_;
  lock.unlock();
  notifier->sleep(read ? &loop_ : nullptr, likely.get(), -1, net::Clock::now() + timeout);
  lock.lock();
  std::erase_if(waitable.waiters,
                [&](const Waitable::Waiter& waiter) { return waiter.notifier == notifier; });
  return waitable.ready(want);
}

bool Node::wait_for_room(const Cast& cast, Duration timeout) {
  std::unique_lock lock(mutex_);
  if (over_limit(cast) == nullptr) return true;
  const std::size_t next = credits_.count + 1;
  lock.unlock();
  wait(credits_, next, timeout);
  return false;
}

void Node::wait_readable(int fd, Duration timeout) {
  std::unique_lock lock(mutex_);
  release_held();
  const auto likely = last_link_;
  lock.unlock();
  thread_notifier()->reset();
  thread_notifier()->sleep(&loop_, likely.get(), fd, net::Clock::now() + timeout);
}

bool Node::watch(Waitable& waitable, Waitable::Waiter waiter) {
  const std::scoped_lock lock(mutex_);
  if (waitable.ready(waiter.want)) return false;
  release_held();
  waitable.waiters.push_back(std::move(waiter));
  return true;
}

void Node::unwatch(Waitable& waitable, std::uint64_t token) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(waitable.waiters, [&](const Waitable::Waiter& waiter) { return waiter.token == token; });
}

}  // namespace viceroy::actor
