#include "snapshot.h"

#include <fcntl.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>

#include "memory/routing/endpoint.h"
#include "snapshot/snapshots.h"

using namespace nanobind::literals;
using namespace viceroy;
using namespace viceroy::bindings;
using snapshot::Snapshots;

namespace {

// The ranks need each other's addresses before they can make their Snapshots.
struct SnapshotTransport {
  std::unique_ptr<memory::Transport> transport;
};

struct BoundSnapshots {
  std::vector<bindings::Tensor> owners;  // Of the last request. They come first, so that they go last.
  std::unique_ptr<Snapshots> snapshots;
};

std::vector<memory::Span> spans_of(const SnapshotTensors& tensors) {
  std::vector<memory::Span> spans;
  spans.reserve(tensors.all.size());
  for (const snapshot::Tensor& tensor : tensors.all) spans.push_back(tensor.span);
  return spans;
}

void make_snapshots(BoundSnapshots* self, SnapshotTransport* transport, snapshot::Rank rank,
                    std::vector<std::string> addresses, std::vector<std::uint32_t> hosts,
                    const std::vector<int>& files, std::uint64_t layout, int device, bool parity,
                    std::size_t most_bytes) {
  if (files.size() != snapshot::kMostSlots + snapshot::kParityBuffers || rank >= hosts.size() ||
      addresses.size() != hosts.size() || (hosts.size() > 1 && (!transport || !transport->transport)))
    throw std::invalid_argument("snapshots need all their files, and an address and a host for each rank");
  snapshot::Options options{rank, std::move(addresses), std::move(hosts), layout, device, parity, most_bytes};
  for (const int file : files) {
    const bool is_slot = options.slots.size() < snapshot::kMostSlots;
    Fd own = Fd::checked(::fcntl(file, F_DUPFD_CLOEXEC, 0), "take a snapshot's file");
    (is_slot ? options.slots : options.parities)
        .push_back(snapshot::map_buffer(std::move(own), is_slot ? device : memory::kHost));
  }
  auto links = transport ? std::move(transport->transport) : nullptr;
  new (self) BoundSnapshots{.snapshots = std::make_unique<Snapshots>(std::move(links), std::move(options))};
}

void bind_values(nb::module_& module) {
  const nb::exception<snapshot::Interrupted> interrupted(module, "SnapshotsInterrupted", PyExc_RuntimeError);
  module.attr("SNAPSHOT_FILES") = snapshot::kMostSlots + snapshot::kParityBuffers;
  module.def(
      "snapshot_copies",
      [](const std::vector<std::uint32_t>& hosts) {
        const snapshot::ParitySets sets(hosts);
        std::vector<double> copies(hosts.size());
        for (snapshot::Rank rank = 0; rank < hosts.size(); ++rank) copies[rank] = sets.copies(rank);
        return copies;
      },
      "hosts"_a, "The host memory that each rank takes with parity, in multiples of its part.");
  nb::class_<SnapshotTensors>(module, "SnapshotTensors")
      .def(
          "__init__",
          [](SnapshotTensors* self, const std::vector<std::pair<bindings::Tensor, bool>>& tensors,
             int device) {
            new (self) SnapshotTensors();
            for (const auto& [tensor, shared] : tensors) self->add(tensor, shared, device);
          },
          "tensors"_a, "device"_a, "Each tensor comes with whether all ranks have the same.")
      .def("places", [](const SnapshotTensors& self) {
        std::vector<std::pair<std::uintptr_t, std::size_t>> places;
        for (const memory::Span& span : spans_of(self))
          places.emplace_back(reinterpret_cast<std::uintptr_t>(span.data), span.size);
        return places;
      });
  nb::class_<SnapshotTransport>(module, "SnapshotTransport", "With no seat, it reaches only this host.")
      .def(
          "__init__",
          [](SnapshotTransport* self, nb::handle seat) {
            new (self) SnapshotTransport{seat.is_none() ? memory::make_transport({})
                                                        : Seat(seat, {}, 0).make_transport()};
          },
          "seat"_a.none())
      .def("address", [](const SnapshotTransport& self) {
        return self.transport ? self.transport->address() : std::string();
      });
  nb::class_<snapshot::Found>(module, "FoundSnapshot")
      .def_prop_ro("step", [](const snapshot::Found& found) { return found.point.step; })
      .def_ro("rebuilt", &snapshot::Found::rebuilt)
      .def_ro("bytes_read", &snapshot::Found::bytes_read)
      .def_prop_ro("blob",
                   [](const snapshot::Found& found) {
                     return nb::bytes(found.manifest.blob.data(), found.manifest.blob.size());
                   })
      .def_prop_ro("holders", [](const snapshot::Found& found) {
        std::vector<std::optional<snapshot::Rank>> holders;
        holders.reserve(found.manifest.entries.size());
        for (const snapshot::Entry& entry : found.manifest.entries) holders.push_back(entry.holder);
        return holders;
      });
  nb::class_<snapshot::Held>(module, "HeldSnapshot")
      .def("intact", &snapshot::Held::intact, WithoutGil())
      .def(
          "bytes",
          [](const snapshot::Held& held) {
            return nb::ndarray<nb::numpy, std::uint8_t>(held.bytes.data, {held.bytes.size}, nb::find(held));
          },
          nb::rv_policy::reference, nb::sig("def bytes(self) -> typing.Any"))
      .def("offsets", [](const snapshot::Held& held) {
        std::vector<std::uint64_t> offsets;
        offsets.reserve(held.entries.size());
        for (const snapshot::Entry& entry : held.entries) offsets.push_back(entry.offset);
        return offsets;
      });
}

}  // namespace

void bind_snapshot(nb::module_& module) {
  bind_values(module);
  using Branches = std::optional<std::map<std::uint64_t, std::uint64_t>>;
  nb::class_<BoundSnapshots>(module, "Snapshots", "One rank's snapshots in host memory.")
      .def("__init__", make_snapshots, "transport"_a.none(), nb::kw_only(), "rank"_a, "addresses"_a,
           "hosts"_a, "files"_a, "layout"_a, "device"_a, "parity"_a, "most_bytes"_a)
      .def(
          "find",
          [](BoundSnapshots& self, std::uint64_t lowest_step, Branches branches,
             const snapshot::Progress& progress) {
            return self.snapshots->find({lowest_step, std::move(branches)}, progress);
          },
          "lowest_step"_a, "branches"_a.none(), "progress"_a, WithoutGil())
      .def(
          "fill",
          [](BoundSnapshots& self, const SnapshotTensors& tensors, Stream stream,
             const snapshot::Progress& progress) {
            return self.snapshots->fill(spans_of(tensors), pointer(stream), progress);
          },
          "tensors"_a, "stream"_a, "progress"_a, WithoutGil())
      .def(
          "check",
          [](BoundSnapshots& self, const SnapshotTensors& tensors, Stream stream) {
            return self.snapshots->check(spans_of(tensors), pointer(stream));
          },
          "tensors"_a, "stream"_a, WithoutGil())
      .def("cause", [](BoundSnapshots& self) { return self.snapshots->cause(); })
      .def("foreign", [](BoundSnapshots& self) { return self.snapshots->foreign(); })
      .def(
          "due", [](BoundSnapshots& self, std::uint64_t step) { return self.snapshots->due(step); }, "step"_a,
          WithoutGil())
      .def(
          "take",
          [](BoundSnapshots& self, std::uint64_t step, std::uint64_t branch, const SnapshotTensors& tensors,
             const nb::bytes& blob, bool able, bool confirmed, bool alone, bool hold, bool overlapped,
             bool verified, Stream stream) {
            snapshot::Request request{step,       branch,    tensors.all, {blob.c_str(), blob.size()},
                                      able,       confirmed, alone,       hold,
                                      overlapped, verified};
            {
              const nb::gil_scoped_release release;
              self.snapshots->take(std::move(request), pointer(stream));
            }
            self.owners = tensors.owners;
          },
          "step"_a, "branch"_a, "tensors"_a, "blob"_a, "able"_a, "confirmed"_a, "alone"_a, "hold"_a,
          "overlapped"_a, "verified"_a, "stream"_a)
      .def("copying", [](BoundSnapshots& self) { return self.snapshots->copying(); })
      .def(
          "wait",
          [](BoundSnapshots& self, double timeout) {
            return self.snapshots->wait(memory::Clock::now() + duration(timeout));
          },
          "timeout"_a, WithoutGil())
      .def("progress", [](BoundSnapshots& self) { return self.snapshots->progress(); })
      .def(
          "confirm", [](BoundSnapshots& self, bool good) { self.snapshots->confirm(good); }, "good"_a)
      .def("distrust", [](BoundSnapshots& self) { self.snapshots->distrust(); })
      .def("torn", [](BoundSnapshots& self) { return self.snapshots->torn(); })
      .def("held", [](BoundSnapshots& self) { return self.snapshots->held(); })
      .def("release", [](BoundSnapshots& self) { self.snapshots->release(); })
      .def("last",
           [](BoundSnapshots& self) {
             const auto point = self.snapshots->last();
             return point ? std::optional(point->step) : std::nullopt;
           })
      .def("stopped", [](BoundSnapshots& self) { return self.snapshots->stopped(); })
      .def("close", [](BoundSnapshots& self) { self.snapshots->close(); }, WithoutGil());
}
