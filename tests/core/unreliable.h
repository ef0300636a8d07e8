// A transport whose reads are slow, finish out of order, fail, and deliver wrong bytes.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <random>

#include "transports.h"

namespace viceroy::memory {

struct Troubles {
  unsigned seed = 0;
  std::chrono::microseconds longest_delay{0};
  double failure_rate = 0;
  // Silent damage to regions from `corrupt_from` on. Only a digest can tell.
  double corruption_rate = 0;
  Key corrupt_from = 0;
  // Reads of such regions take turns, this far apart.
  std::chrono::microseconds pace{0};
  Way way = Way::kShared;
};

class UnreliableReader final : public Reader {
 public:
  UnreliableReader(std::unique_ptr<Reader> inner, Troubles troubles)
      : inner_(std::move(inner)), troubles_(troubles), random_(troubles.seed) {}

  void post(Read read) override {
    auto due = Clock::now() + troubles_.longest_delay * (random_() % 100) / 100;
    if (damageable(read)) due = next_turn_ = std::max(next_turn_, Clock::now()) + troubles_.pace;
    delayed_.emplace(due, std::move(read));
  }

  std::vector<Completion> poll(Clock::time_point deadline) override {
    while (!delayed_.empty() && delayed_.begin()->first <= Clock::now()) {
      const Read read = delayed_.extract(delayed_.begin()).mapped();
      posted_[read.id] = read;
      inner_->post(read);
    }
    auto completions =
        inner_->poll(delayed_.empty() ? deadline : std::min(deadline, delayed_.begin()->first));
    for (Completion& completion : completions) {
      const Read read = posted_.extract(completion.id).mapped();
      if (completion.status != Completion::Status::kOk) continue;
      if (happens(troubles_.failure_rate)) {
        completion.status = Completion::Status::kFailed;
        if (read.kind == Read::Kind::kCopy) std::memset(read.into.data, 0xFF, read.into.size);
      } else if (damageable(read) && happens(troubles_.corruption_rate)) {
        read.into.data[random_() % read.into.size] ^= std::byte{0x10};
      }
    }
    return completions;
  }

  void cancel() override {
    delayed_.clear();
    posted_.clear();
    next_turn_ = {};
    inner_->cancel();
  }
  void pin(Span span) override { inner_->pin(span); }
  void wake() override { inner_->wake(); }

 private:
  bool happens(double rate) { return std::bernoulli_distribution(rate)(random_); }
  bool damageable(const Read& read) const {
    return read.kind == Read::Kind::kCopy && troubles_.corrupt_from && read.key >= troubles_.corrupt_from;
  }

  std::unique_ptr<Reader> inner_;
  Troubles troubles_;
  std::mt19937 random_;
  Clock::time_point next_turn_;
  std::multimap<Clock::time_point, Read> delayed_;
  std::map<std::uint64_t, Read> posted_;
};

class UnreliableTransport final : public Transport {
 public:
  explicit UnreliableTransport(Troubles troubles)
      : inner_(make_transport(troubles.way)), troubles_(troubles) {}

  const std::string& address() const override { return inner_->address(); }
  Span allocate(Key key, std::size_t size, int device) override {
    return inner_->allocate(key, size, device);
  }
  Span allocate_sparse(Key key, std::size_t size) override { return inner_->allocate_sparse(key, size); }
  void expose(Key key, Span span) override { inner_->expose(key, span); }
  std::shared_ptr<const void> retract(Key key) override { return inner_->retract(key); }
  void publish(Slot first, Slot count, Version version) override { inner_->publish(first, count, version); }
  std::unique_ptr<Reader> reader() override {
    return std::make_unique<UnreliableReader>(inner_->reader(), troubles_);
  }
  std::size_t best_read_bytes() const override { return inner_->best_read_bytes(); }
  void close() override { inner_->close(); }

 private:
  std::unique_ptr<Transport> inner_;
  Troubles troubles_;
};

template <class T>
Span span_of(std::vector<T>& values) {
  return {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace viceroy::memory
