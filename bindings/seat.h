// A rank's place in a job, as Python gives it.
#pragma once

#include <nanobind/ndarray.h>

#include "ft.h"
#include "memory/transport.h"
#include "rank/lighthouse_client.h"

namespace viceroy::bindings {

using Tensor = nb::ndarray<>;
using Stream = std::uintptr_t;

inline void* pointer(Stream stream) { return reinterpret_cast<void*>(stream); }

inline memory::Span span_of(const Tensor& tensor) {
  const bool host = tensor.device_type() == nb::device::cpu::value;
  return {static_cast<std::byte*>(tensor.data()), tensor.nbytes(), host ? memory::kHost : tensor.device_id()};
}

// The memory as a flat tensor with the type and device of `like`. It keeps its owner alive.
inline nb::ndarray<nb::pytorch> tensor_of(memory::Span span, const Tensor& like, nb::handle owner) {
  return {span.data,       {span.size / like.itemsize()}, owner, {}, like.dtype(), like.device_type(),
          like.device_id()};
}

// Reads a `viceroy.ft.Seat`.
class Seat {
 public:
  Seat(nb::handle seat, const ft::JobSpec& spec, std::uint64_t layout);
  // While one is alive, the first SIGTERM makes the rank resign, unless the program handles that signal.
  static std::shared_ptr<void> catch_sigterm();

  std::unique_ptr<memory::Transport> make_transport() const;
  ft::ClientOptions options;

 private:
  memory::Options memory_;
};

}  // namespace viceroy::bindings
