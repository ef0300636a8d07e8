// How the ranks of a group hear from each other. All of it is one-sided reads, on the transport's links.
#pragma once

#include <atomic>
#include <stdexcept>

#include "memory/transport.h"
#include "platform/platform.h"
#include "snapshot/points.h"

namespace viceroy::snapshot {

// Another rank has died, has stopped or is out of reach, or this one is being closed.
struct Interrupted : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Where a rank's peers find one of its buffers.
struct Place {
  memory::Key key = 0;
  std::uint64_t generation = 0;
  std::uint64_t size = 0;
};
// A rank's part and parity of the point that its set is working on.
struct Offer {
  Place part;
  Place parity;
};

// One thread's reads.
class Reads {
 public:
  struct Wanted {
    Rank owner;
    memory::Read read;
  };

  Reads(ft::Platform& platform, memory::Transport& transport, const std::vector<std::string>& addresses)
      : platform_(platform), reader_(transport.reader()), addresses_(addresses) {}

  // Makes `count` reads, each in one of `lanes` that is free, and returns when all have been passed to
  // `done`. Throws Interrupted.
  void run(std::size_t count, std::size_t lanes,
           const std::function<Wanted(std::size_t index, std::size_t lane)>& make,
           const std::function<void(std::size_t index, std::size_t lane)>& done);
  // From any thread. The present `run` throws, and so do later ones.
  void close();

 private:
  ft::Platform& platform_;
  const std::unique_ptr<memory::Reader> reader_;
  const std::vector<std::string>& addresses_;
  std::atomic<bool> closed_ = false;
};

// All ranks make the same calls of `agree` and `offer`, in the same order.
class Peers {
 public:
  // A group of one rank needs no transport.
  Peers(ft::Platform& platform, std::unique_ptr<memory::Transport> transport,
        std::vector<std::string> addresses, Rank rank);

  // Rank 0 reads every rank's message, and all return what it makes of them. Throws Interrupted.
  template <class Message, class Combine>
  auto agree(const Message& own, const Combine& combine) {
    using Result = decltype(combine(std::vector<Message>()));
    return wire::decode<Result>(exchange(wire::encode(own), [&](const std::vector<std::string>& encoded) {
      std::vector<Message> all;
      all.reserve(encoded.size());
      for (const std::string& each : encoded) all.push_back(wire::decode<Message>(each));
      return wire::encode(combine(all));
    }));
  }
  bool all(bool own);

  // The buffer with that number may be read from now on. `size` is how much of it is in use.
  Place expose(std::size_t number, memory::Span buffer, std::size_t size);
  // No rank may still need the offer before. Returns the number by which the others ask for this one.
  std::uint64_t offer(const Offer& offer);
  std::vector<Offer> read_offers(Reads& reads, const std::vector<Rank>& ranks, std::uint64_t number) const;
  static memory::Read read_of(const Place& place, std::size_t offset, memory::Span into);

  Reads& reads() { return *reads_; }  // For the thread that calls `agree`.
  std::unique_ptr<Reads> make_reads() { return std::make_unique<Reads>(platform_, *transport_, addresses_); }
  // From any thread. The others' waits for this rank end too.
  void close();

 private:
  std::string exchange(const std::string& own,
                       const std::function<std::string(const std::vector<std::string>&)>& combine);
  void publish(memory::Key key, memory::Span box, std::uint64_t number, std::string_view bytes);

  ft::Platform& platform_;
  const std::unique_ptr<memory::Transport> transport_;
  const std::vector<std::string> addresses_;
  const Rank rank_;
  std::unique_ptr<Reads> reads_;
  memory::Span message_, result_, offer_;
  std::vector<std::size_t> exposed_ = std::vector<std::size_t>(kMostSlots + kParityBuffers);
  std::uint64_t exchanges_ = 0;
  std::uint64_t offers_ = 0;
};

}  // namespace viceroy::snapshot
