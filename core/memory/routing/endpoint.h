// An owner with all its listeners. Besides being a Transport, it can export memory that peers may change.
#pragma once

#include "memory/registry.h"

namespace viceroy::memory {

class Endpoint final : public Transport {
 public:
  explicit Endpoint(Options options);

  // Its listeners' addresses, with spaces between.
  const std::string& address() const override { return address_; }
  Span allocate(Key key, std::size_t size, int device) override {
    return registry_.allocate(key, size, device, false);
  }
  Span allocate_sparse(Key key, std::size_t size) override {
    return registry_.allocate(key, size, kHost, true);
  }
  void expose(Key key, Span span) override { registry_.expose(key, span); }
  std::shared_ptr<const void> retract(Key key) override { return registry_.retract(key); }
  void publish(Slot first, Slot count, Version version) override { registry_.publish(first, count, version); }
  std::unique_ptr<Reader> reader() override;
  std::size_t best_read_bytes() const override;
  std::size_t parallel_reads() const override { return options_.host.empty() ? 1 : options_.streams; }
  void close() override { registry_.close(); }

  Export export_region(Span span, bool writable, std::shared_ptr<void> keep) {
    return registry_.export_region(span, writable, std::move(keep));
  }
  void withdraw(Export handle) { registry_.withdraw(handle); }
  std::size_t export_count() { return registry_.export_count(); }

 private:
  const Options options_;
  Registry registry_;
  std::string address_;
};

// Throws std::invalid_argument or std::runtime_error if it cannot listen, or has no card to be forced to.
std::unique_ptr<Transport> make_transport(const Options& options);

// With its defaults filled in.
Options with_defaults(Options options);

}  // namespace viceroy::memory
