// What `viceroy doctor` and `viceroy.gpu` ask about GPUs and RDMA cards.
#include <arpa/inet.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "gpu/device.h"
#include "memory/processor.h"
#include "memory/routing/trial.h"
#include "verbs/registration.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace viceroy;

namespace {

using Fields = nb::typed<nb::dict, nb::str, nb::any>;

// Device memory for the self-test, which must not depend on how torch was built.
struct DeviceBytes {
  gpu::Resource memory;
  std::size_t size;
  int device;

  void copy(void* to, const void* from) const {
    const gpu::KeptChoice kept;
    const auto processor = memory::make_gpu_processor(device);
    processor->copy(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), size);
    processor->wait();
  }
};

Fields describe_gpus() {
  const gpu::Vendor& gpu = gpu::vendor();
  int count = 0;
  gpu::check(gpu.device_count(&count), "count its devices");
  nb::list devices;
  for (int device = 0; device < count; ++device) {
    std::array<char, 256> name{};
    std::size_t bytes = 0;
    gpu::check(gpu.device_name(name.data(), name.size() - 1, device), "query the device");
    gpu::check(gpu.device_memory(&bytes, device), "query the device");
    nb::dict fields;
    fields["name"] = name.data();
    fields["memory"] = bytes;
    fields["architecture"] = gpu.architecture(device);
    fields["bus"] = gpu::pci_address(device);
    devices.append(fields);
  }
  nb::dict all;
  all["name"] = gpu.name;
  all["library"] = gpu.library;
  all["version"] = gpu.version;
  all["devices"] = devices;
  return all;
}

Fields describe_cards() {
  const verbs::Inventory& inventory = verbs::inventory();
  nb::list cards;
  for (const verbs::Card& card : inventory.cards) {
    if (!card.active) continue;
    std::array<char, INET6_ADDRSTRLEN> gid{};
    ::inet_ntop(AF_INET6, card.link.gid.raw.data(), gid.data(), gid.size());
    nb::dict fields;
    fields["name"] = card.name;
    fields["port"] = card.port;
    fields["link"] = card.ethernet ? "RoCE" : "InfiniBand";
    fields["gid"] = gid.data();
    fields["gid_index"] = card.link.gid_index;
    fields["mtu"] = 128 << card.link.mtu;
    fields["rate"] = card.rate;
    fields["traffic_class"] = verbs::settings().traffic_class;
    fields["service_level"] = verbs::settings().service_level;
    cards.append(fields);
  }
  nb::dict all;
  all["cards"] = cards;
  all["listed"] = inventory.listed;
  all["problems"] = inventory.problems;
  all["left_out"] = inventory.left_out;
  return all;
}

// The nearest cards, how they take this GPU's memory, and else why they do not.
std::tuple<std::vector<std::string>, std::string, std::string> try_gpu_direct(int device) {
  constexpr std::size_t kSize = 2 << 20;
  constexpr const char* kKinds[] = {"", "", "dma-buf", "peer memory"};
  const gpu::KeptChoice kept;
  verbs::CardSet active = 0;
  for (std::size_t card = 0; card < verbs::cards().size(); ++card)
    active |= verbs::cards()[card].active << card;
  const verbs::CardSet near = verbs::nearest(active, device);
  std::vector<std::string> names;
  for (std::size_t card = 0; card < verbs::cards().size(); ++card) {
    if ((near >> card & 1) != 0) names.push_back(verbs::cards()[card].name);
  }
  const gpu::Resource memory = gpu::allocate(device, kSize);
  verbs::Registration registration(memory.get(), kSize, device, verbs::kRemoteRead);
  if (!registration.reaches(near)) return {names, "", registration.refusal()};
  return {names, kKinds[static_cast<int>(registration.kind())], ""};
}

}  // namespace

void bind_devices(nb::module_& module) {
  module.def("gpu_platform", &gpu::platform);
  module.def("describe_gpus", &describe_gpus);
  module.def("describe_cards", &describe_cards);
  module.def("try_gpu_direct", &try_gpu_direct);
  module.def("gpu_runtime", [] { return std::pair(gpu::vendor().library, gpu::vendor().version); });
  nb::enum_<FastPath>(module, "FastPath")
      .value("gpu_ipc", FastPath::kGpuIpc)
      .value("gpu_direct", FastPath::kGpuDirect)
      .value("verbs", FastPath::kVerbs);
  module.def("turn_off", &turn_off, "path"_a, "reason"_a);
  module.def(
      "try_fast_path",
      [](FastPath path, int device, const nb::callable& on_ready) {
        memory::try_fast_path(path, device, [&] { on_ready(); });
      },
      "path"_a, "device"_a, "on_ready"_a);
  module.def("load_kernels", [](int device) {
    const gpu::KeptChoice kept;
    memory::make_processor(device);
  });
  module.def("gpu_of", [](std::uintptr_t address) {
    int device = 0;
    gpu::check(gpu::vendor().device_of(&device, reinterpret_cast<void*>(address)),
               "find the memory's device");
    return device;
  });

  nb::class_<DeviceBytes>(module, "DeviceBytes")
      .def("__init__",
           [](DeviceBytes* self, const nb::bytes& bytes, int device) {
             const gpu::KeptChoice kept;
             const DeviceBytes made{gpu::allocate(device, bytes.size()), bytes.size(), device};
             made.copy(made.memory.get(), bytes.c_str());
             new (self) DeviceBytes(made);
           })
      .def("__bytes__",
           [](const DeviceBytes& self) {
             std::string bytes(self.size, '\0');
             self.copy(bytes.data(), self.memory.get());
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def_prop_ro("__cuda_array_interface__", [](const DeviceBytes& self) -> Fields {
        nb::dict fields;
        fields["shape"] = nb::make_tuple(self.size);
        fields["typestr"] = "|u1";
        fields["data"] = nb::make_tuple(reinterpret_cast<std::uintptr_t>(self.memory.get()), false);
        fields["version"] = 3;
        return fields;
      });
}
