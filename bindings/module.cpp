#include <nanobind/nanobind.h>

void bind_lighthouse(nanobind::module_& module);
void bind_backend(nanobind::module_& module);
void bind_participant(nanobind::module_& module);
void bind_member(nanobind::module_& module);
void bind_snapshot(nanobind::module_& module);
void bind_host(nanobind::module_& module);
void bind_actor(nanobind::module_& module);
void bind_rdma(nanobind::module_& module);
void bind_devices(nanobind::module_& module);

NB_MODULE(_core, module) {
  module.doc() = "Viceroy's C++ core.";
  bind_lighthouse(module);
  bind_backend(module);
  bind_snapshot(module);
  bind_member(module);
  bind_participant(module);
  bind_host(module);
  bind_actor(module);
  bind_rdma(module);
  bind_devices(module);
}
