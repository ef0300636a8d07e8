#include "rank/participant.h"

#include <nanobind/stl/shared_ptr.h>

#include "gil.h"
#include "seat.h"

using namespace nanobind::literals;
using namespace viceroy;
using namespace viceroy::bindings;
using namespace viceroy::ft;

namespace {

// Keeps the tensors alive for as long as the participant uses them.
struct BoundParticipant {
  Tensor like;
  std::vector<Tensor> in_use;
  std::shared_ptr<void> sigterm;
  std::unique_ptr<Participant> participant;
};

Participant::Deadline in(double seconds) { return memory::Clock::now() + duration(seconds); }

std::vector<memory::Span> spans_of(const std::vector<Tensor>& tensors) {
  std::vector<memory::Span> spans;
  spans.reserve(tensors.size());
  for (const Tensor& tensor : tensors) spans.push_back(span_of(tensor));
  return spans;
}

void make_participant(BoundParticipant* self, nb::handle place, std::uint32_t min_replicas,
                      std::uint64_t layout, std::uint64_t digest, bool fresh_quorums, Tensor like,
                      std::size_t bytes, std::shared_ptr<CollectiveBackend> backend) {
  const auto seat = std::make_shared<Seat>(place, Participant::spec(min_replicas), layout);
  ParticipantOptions options{
      .seat = seat->options,
      .digest = digest,
      .fresh_quorums = fresh_quorums,
      .buckets = {.sizes = {bytes}, .device = span_of(like).device, .backend = std::move(backend)},
      .make_transport = [seat] { return seat->make_transport(); }};
  auto sigterm = Seat::catch_sigterm();
  auto participant = without_gil([&] { return std::make_unique<Participant>(std::move(options)); });
  new (self) BoundParticipant{std::move(like), {}, std::move(sigterm), std::move(participant)};
}

// Releases the tensors, unless the answer shows that the participant is still using them.
template <class Answer>
Answer settled(BoundParticipant& self, Answer answer) {
  const auto unsettled = []<class Kind>(const Kind&) {
    return std::is_same_v<Kind, Pending> || std::is_same_v<Kind, ExportState> ||
           std::is_same_v<Kind, Receive>;
  };
  if (!std::visit(unsettled, answer)) self.in_use.clear();
  return answer;
}

void bind_answers(nb::module_& module) {
  nb::class_<Pending>(module, "Pending")
      .def_ro("moved", &Pending::moved)
      .def_ro("excused", &Pending::excused);
  nb::class_<Quorum>(module, "Quorum")
      .def_ro("attempt", &Quorum::attempt)
      .def_ro("healed", &Quorum::healed)
      .def_ro("index", &Quorum::self)
      .def_ro("received", &Quorum::received);
  nb::class_<ExportState>(module, "ExportState").def_ro("received", &ExportState::received);
  nb::enum_<Destination>(module, "Destination")
      .value("fresh", Destination::kFresh)
      .value("used", Destination::kUsed)
      .value("own", Destination::kOwn);
  nb::class_<Receive>(module, "Receive").def_prop_ro("description", [](const Receive& receive) {
    return nb::bytes(receive.description.data(), receive.description.size());
  });
  nb::class_<Decision>(module, "Decision")
      .def_ro("committed", &Decision::committed)
      .def_ro("quorum", &Decision::quorum);
  nb::class_<JobOver>(module, "JobOver").def_ro("released", &JobOver::released);
}

}  // namespace

void bind_participant(nb::module_& module) {
  using Self = BoundParticipant;
  bind_answers(module);
  nb::class_<Self>(module, "Participant", "One rank's part in a job whose loop the caller drives.")
      .def("__init__", make_participant, "seat"_a, nb::kw_only(), "min_replicas"_a, "layout"_a, "digest"_a,
           "fresh_quorums"_a, "like"_a, "bytes"_a, "backend"_a.none())
      .def(
          "open",
          [](Self& self, bool shrink, double timeout) {
            return settled(self, without_gil([&] { return self.participant->open(shrink, in(timeout)); }));
          },
          "shrink"_a, "timeout"_a)
      .def(
          "decide",
          [](Self& self, double timeout) {
            return settled(self, without_gil([&] { return self.participant->decide(in(timeout)); }));
          },
          "timeout"_a)
      .def(
          "export_state",
          [](Self& self, const nb::bytes& description, std::vector<Tensor> tensors, Stream stream) {
            const std::string_view bytes(description.c_str(), description.size());
            self.in_use.swap(tensors);
            without_gil(
                [&] { self.participant->export_state(bytes, spans_of(self.in_use), pointer(stream)); });
          },
          "description"_a, "tensors"_a, "stream"_a)
      .def(
          "receive",
          [](Self& self, std::vector<Tensor> tensors, Destination room, Stream stream) {
            self.in_use.swap(tensors);
            without_gil([&] { self.participant->receive(spans_of(self.in_use), room, pointer(stream)); });
          },
          "tensors"_a, "room"_a, "stream"_a)
      .def(
          "quorum",
          [](Self& self, double timeout) {
            return without_gil([&] { return self.participant->quorum(in(timeout)); });
          },
          "timeout"_a)
      .def(
          "send_buffer",
          [](Self& self) { return tensor_of(self.participant->send_buffer(), self.like, nb::find(self)); },
          nb::rv_policy::reference, nb::sig("def send_buffer(self) -> typing.Any"))
      .def("route",
           [](Self& self) {
             const Reducer::Route route = self.participant->route();
             return std::pair(route.backend, route.path_names());
           })
      .def(
          "result",
          [](Self& self) { return tensor_of(self.participant->result(), self.like, nb::find(self)); },
          nb::rv_policy::reference, nb::sig("def result(self) -> typing.Any"))
      .def(
          "reduce",
          [](Self& self, std::uint64_t attempt, memory::Dtype dtype, std::size_t size,
             const std::string& call, Stream stream) {
            without_gil([&] { self.participant->reduce(attempt, dtype, size, call, pointer(stream)); });
          },
          "attempt"_a, "dtype"_a, "size"_a, "call"_a, "stream"_a)
      .def(
          "reduced",
          [](Self& self, double timeout) {
            return without_gil([&] { return self.participant->reduced(in(timeout)); });
          },
          "timeout"_a)
      .def(
          "bind", [](Self& self, std::uint64_t attempt) { self.participant->bind(attempt); }, "attempt"_a)
      .def("abort_step", [](Self& self) { self.participant->abort_step(); })
      .def(
          "loading", [](Self& self, bool begins) { self.participant->loading(begins); }, "begins"_a)
      .def("mismatch", [](Self& self) { return self.participant->mismatch(); })
      .def("advance", [](Self& self) { self.participant->report_progress(); })
      .def(
          "close",
          [](Self& self, bool leave) {
            without_gil([&] { self.participant->close(leave); });
            self.sigterm.reset();
          },
          "leave"_a);
}
