#include "collective/courier.h"

#include "gil.h"
#include "seat.h"

using namespace nanobind::literals;
using namespace viceroy;
using namespace viceroy::bindings;
using namespace viceroy::ft;

void bind_courier(nb::module_& module) {
  nb::enum_<memory::Dtype>(module, "Dtype")
      .value("float32", memory::Dtype::kFloat32)
      .value("bfloat16", memory::Dtype::kBfloat16)
      .value("int64", memory::Dtype::kInt64)
      .value("block8", memory::Dtype::kBlock8);
  nb::class_<Errand>(module, "Errand")
      .def_ro("serial", &Errand::serial)
      .def_ro("group", &Errand::group)
      .def_ro("meeting_point", &Errand::meeting_point)
      .def_ro("rank", &Errand::rank)
      .def_ro("ranks", &Errand::ranks)
      .def_ro("dtype", &Errand::dtype)
      .def_ro("offset", &Errand::offset)
      .def_ro("size", &Errand::size);
  const nb::class_<Courier::Recall> recall(module, "Recall");
  const nb::class_<Courier::Closed> closed(module, "CourierClosed");
  nb::class_<Courier>(module, "Courier")
      .def(nb::init<std::string>(), "meeting_point"_a)
      .def("take", [](Courier& self) { return without_gil([&] { return self.take(); }); })
      .def(
          "answer",
          [](Courier& self, std::uint64_t serial, std::uintptr_t total) {
            self.answer(serial, static_cast<const std::byte*>(pointer(total)));
          },
          "serial"_a, "total"_a);
}
