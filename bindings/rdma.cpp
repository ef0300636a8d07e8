#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "actor/message.h"
#include "gil.h"
#include "gpu/device.h"
#include "memory/routing/endpoint.h"
#include "memory/routing/transfers.h"
#include "net/socket.h"
#include "net/tls.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace viceroy;
using namespace viceroy::memory;

namespace {

using namespace std::chrono_literals;
using Pems = std::optional<std::pair<nb::bytes, nb::bytes>>;
using Place = std::tuple<std::uintptr_t, std::size_t, int>;  // An address, a size and a device.

Span span_at(const Place& place) {
  const auto [address, size, device] = place;
  return {reinterpret_cast<std::byte*>(address), size, device};
}

Clock::duration duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(std::min(seconds, 1e9)));
}

std::shared_ptr<const net::TlsContext> context_of(const Pems& pems) {
  if (!pems) return nullptr;
  return std::make_shared<net::TlsContext>(net::Credentials{{pems->first.c_str(), pems->first.size()},
                                                            {pems->second.c_str(), pems->second.size()}});
}

// Native threads must not touch a Python object. So the references that they release are queued here, and a
// Python thread drops them.
class Returns {
 public:
  // A forked child makes its own, since the parent's mutex may have been locked at the fork. It is never
  // destroyed.
  static Returns& get() {
    static Returns* only = nullptr;
    static unsigned born = 0;
    if (std::exchange(born, actor::generation()) != actor::generation() || !only) only = new Returns;
    return *only;
  }

  std::shared_ptr<void> hold(nb::object object) {
    return {object.release().ptr(), [this](void* held) {
              const std::lock_guard lock(mutex_);
              if (held == direct_) return void(direct_ = nullptr);
              objects_.push_back(static_cast<PyObject*>(held));
              changed_.notify_one();
            }};
  }

  // Releases a hold, for a caller that has the GIL. If it was the last, the object is dropped here and not
  // queued.
  void release(std::shared_ptr<void> hold) {
    if (hold.use_count() > 1) return;
    auto* object = static_cast<PyObject*>(hold.get());
    std::unique_lock lock(mutex_);
    direct_ = object;
    lock.unlock();
    hold.reset();
    Py_DECREF(object);
  }

  void clear_some() {
    const auto objects = without_gil([this] {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return !objects_.empty(); });
      return std::exchange(objects_, {});
    });
    for (PyObject* object : objects) Py_DECREF(object);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<PyObject*> objects_;
  void* direct_ = nullptr;
};

struct Owner {
  std::string address;
  std::shared_ptr<const net::TlsContext> tls;
};

// The reasons for fallbacks, each kind once, until Python takes them.
struct Fallbacks {
  std::mutex mutex;
  unsigned seen = 0;
  std::vector<std::pair<PathFallback, std::string>> unreported;
};

struct Settings {
  Options options;
  std::shared_ptr<Fallbacks> fallbacks = std::make_shared<Fallbacks>();

  Settings(const std::string& transport, bool verbs, bool tcp, bool plain, unsigned streams)
      : options{.verbs = verbs, .tcp = tcp, .plain = plain, .streams = streams} {
    options.on_fallback = [list = fallbacks](PathFallback fallback, const std::string& text) {
      const std::lock_guard lock(list->mutex);
      const unsigned bit = 1U << static_cast<unsigned>(fallback);
      if ((std::exchange(list->seen, list->seen | bit) & bit) == 0)
        list->unreported.emplace_back(fallback, text);
    };
    options = with_defaults(options.force(transport));
  }
};

// A verb, the owner, key and version of an export, an offset, local memory, an operand and the expected
// value.
using Part = std::tuple<int, const Owner*, Key, Version, std::uint64_t, Place, std::uint64_t, std::uint64_t>;

std::shared_ptr<Transfer> submit(Transfers& self, const std::vector<Part>& parts,
                                 const std::vector<std::pair<int, std::uintptr_t>>& streams, double patience,
                                 nb::object keep) {
  std::vector<Operation> operations;
  operations.reserve(parts.size());
  for (const auto& [verb, owner, key, version, offset, place, operand, expected] : parts) {
    operations.push_back({0, owner->address, key, version, static_cast<Verb>(verb), key, offset,
                          span_at(place), operand, expected, 0, owner->tls});
  }
  std::shared_ptr<void> hold = Returns::get().hold(std::move(keep));
  auto transfer = std::make_shared<Transfer>(std::move(operations), duration(patience), hold);
  for (const auto& [device, stream] : streams) transfer->after(device, reinterpret_cast<void*>(stream));
  without_gil([&] { self.submit(transfer); });
  Returns::get().release(std::move(hold));
  return transfer;
}

void bind_transfer(nb::module_& module) {
  // The first three methods match those of Waitable, so that Python can wait on either.
  nb::class_<Transfer>(module, "Transfer")
      .def(
          "wait",
          [](Transfer& self, std::size_t /*want*/, std::optional<double> timeout) {
            if (self.wait({})) return true;
            const auto deadline = Clock::now() + duration(timeout.value_or(1e9));
            for (auto left = deadline - Clock::now(); left > 0s; left = deadline - Clock::now()) {
              if (without_gil([&] { return self.wait(std::min<Clock::duration>(left, 100ms)); })) return true;
              if (PyErr_CheckSignals() != 0) throw nb::python_error();
            }
            return false;
          },
          "want"_a, "timeout"_a.none())
      .def("watch",
           [](Transfer& self, std::size_t /*want*/, actor::Notifier& notifier, std::uint64_t token) {
             // This holds the C++ shared_ptr and not the Python object, which a native thread could not
             // release.
             return self.on_end(token,
                                [notifier = notifier.shared_from_this(), token] { notifier->notify(token); });
           })
      .def("unwatch", &Transfer::forget)
      .def_prop_ro("paths", [](const Transfer& self) { return self.outcome().paths; })
      .def("failure",
           [](const Transfer& self) -> std::optional<std::tuple<std::size_t, bool, bool, std::string>> {
             const Transfer::Outcome& outcome = self.outcome();
             if (outcome.status == Completion::Status::kOk) return {};
             return {{outcome.operation, outcome.status == Completion::Status::kStale, outcome.timed_out,
                      outcome.cause}};
           });

  nb::class_<Transfers>(module, "Transfers")
      .def("__init__", [](Transfers* self, const Settings& settings,
                          std::size_t piece_bytes) { new (self) Transfers(settings.options, piece_bytes); })
      .def("submit", &submit);
}

void bind_endpoint(nb::module_& module) {
  nb::class_<Endpoint>(module, "Endpoint")
      .def(
          "__init__",
          [](Endpoint* self, const Settings& settings, std::string host, const Pems& credentials) {
            Options options = settings.options;
            options.host = std::move(host);
            options.tls = context_of(credentials);
            without_gil([&] { new (self) Endpoint(options); });
          },
          "settings"_a, "host"_a, "credentials"_a.none())
      .def_prop_ro("address", &Endpoint::address)
      .def(
          "export_region",
          [](Endpoint& self, const Place& place, std::optional<std::uintptr_t> stream, bool writable,
             nb::object keep) {
            const Span span = span_at(place);
            const std::shared_ptr<void> hold = Returns::get().hold(std::move(keep));
            const Export handle = without_gil([&] {
              if (span.device == kHost) return self.export_region(span, writable, hold);
              const gpu::KeptChoice kept;
              const gpu::Vendor& gpu = gpu::on(span.device);
              if (stream)
                gpu::check(gpu.stream_synchronize(reinterpret_cast<void*>(*stream)), "finish its work");
              return self.export_region(span, writable, hold);
            });
            return std::pair(handle.key, handle.version);
          },
          "place"_a, "stream"_a.none(), "writable"_a, "keep"_a)
      .def("withdraw", [](Endpoint& self, Key key,
                          Version version) { without_gil([&] { self.withdraw({key, version}); }); })
      .def("export_count", &Endpoint::export_count);
}

}  // namespace

void bind_rdma(nb::module_& module) {
  for (const auto& [name, verb] : {std::pair{"READ", Verb::kCopy},
                                   {"WRITE", Verb::kWrite},
                                   {"FETCH_ADD", Verb::kFetchAdd},
                                   {"COMPARE_SWAP", Verb::kCompareSwap},
                                   {"WITHDRAW", Verb::kWithdraw},
                                   {"AWAIT_VERSION", Verb::kVersion}})
    module.attr(name) = static_cast<int>(verb);

  nb::class_<Owner>(module, "MemoryOwner")
      .def(
          "__init__",
          [](Owner* self, std::string address, const Pems& credentials) {
            new (self) Owner{std::move(address), context_of(credentials)};
          },
          "address"_a, "credentials"_a.none());

  nb::class_<Settings>(module, "MemorySettings")
      .def(nb::init<std::string, bool, bool, bool, unsigned>(), "transport"_a, "verbs"_a, "tcp"_a, "plain"_a,
           "streams"_a)
      .def("take_fallbacks", [](Settings& self) {
        const std::lock_guard lock(self.fallbacks->mutex);
        std::vector<std::pair<bool, std::string>> all;  // With whether it is to TCP.
        for (const auto& [fallback, text] : std::exchange(self.fallbacks->unreported, {}))
          all.emplace_back(fallback <= PathFallback::kNoVerbs, text);
        return all;
      });
  bind_transfer(module);
  bind_endpoint(module);

  module.def("clear_returns", [] { Returns::get().clear_some(); });
  module.def("local_host_toward", &net::local_host_toward, nb::call_guard<nb::gil_scoped_release>());
  module.def("bytes_moved", [] {
    std::vector<std::pair<std::string, std::uint64_t>> all;
    for (const char* name : kPathNames) all.emplace_back(name, bytes_moved(static_cast<Path>(all.size())));
    return all;
  });
  module.def(
      "address_of",
      [](nb::handle view) {
        if (!PyMemoryView_Check(view.ptr())) throw nb::type_error("expected a memoryview");
        return reinterpret_cast<std::uintptr_t>(PyMemoryView_GET_BUFFER(view.ptr())->buf);
      },
      nb::sig("def address_of(view: memoryview, /) -> int"));
}
