#include "collective/backend.h"

#include "base/site_settings.h"
#include "gil.h"
#include "gpu/device.h"
#include "seat.h"

using namespace nanobind::literals;
using namespace viceroy;
using namespace viceroy::bindings;
using Backend = ft::CollectiveBackend;

namespace {

struct GpuStream {
  gpu::Resource stream;
};

}  // namespace

void bind_backend(nb::module_& module) {
  nb::class_<GpuStream>(module, "GpuStream",
                        "A stream of high priority that nothing else in the process uses.")
      .def(
          "__init__",
          [](GpuStream* self, int device) {
            const gpu::KeptChoice kept;
            new (self) GpuStream{gpu::make_stream(device)};
          },
          "device"_a)
      .def_prop_ro("pointer",
                   [](const GpuStream& self) { return reinterpret_cast<std::uintptr_t>(self.stream.get()); });
  nb::enum_<memory::Dtype>(module, "Dtype")
      .value("float32", memory::Dtype::kFloat32)
      .value("bfloat16", memory::Dtype::kBfloat16)
      .value("int64", memory::Dtype::kInt64)
      .value("block8", memory::Dtype::kBlock8);
  nb::class_<Backend::Connect>(module, "ConnectOrder")
      .def_ro("communicator", &Backend::Connect::communicator)
      .def_ro("rendezvous", &Backend::Connect::rendezvous)
      .def_ro("rank", &Backend::Connect::rank)
      .def_ro("ranks", &Backend::Connect::ranks)
      .def_ro("failures", &Backend::Connect::failures)
      .def_ro("one_host", &Backend::Connect::one_host);
  nb::class_<Backend::AllReduce>(module, "AllReduceOrder")
      .def_ro("dtype", &Backend::AllReduce::dtype)
      .def_ro("offset", &Backend::AllReduce::offset)
      .def_ro("size", &Backend::AllReduce::size);
  const nb::class_<Backend::Abort> abort(module, "AbortOrder");
  const nb::class_<Backend::Closed> closed(module, "BackendClosed");
  nb::class_<Backend>(module, "CollectiveBackend")
      .def(
          "__init__",
          [](Backend* self, const std::string& rendezvous, std::uint64_t host, std::uint64_t device,
             bool fabric,
             bool required) { new (self) Backend(rendezvous, {host, device, fabric, required}); },
          "rendezvous"_a, nb::kw_only(), "host"_a, "device"_a, "fabric"_a, "required"_a)
      .def("take", [](Backend& self) { return without_gil([&] { return self.take(); }); })
      .def("connected", &Backend::connected, "communicator"_a)
      .def("failed", &Backend::failed, "communicator"_a)
      .def("finished", &Backend::finished);
  module.def(
      "nccl_setting", [](const char* name) { return SiteSetting{nullptr, name}.text(); }, "name"_a,
      "As NCCL would read it, from the environment or its files. Empty if it is not set.");
}
