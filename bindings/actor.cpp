#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

// marshal.h needs Python.h to be included first.
#include <marshal.h>

#include "actor/node.h"
#include "base/debugged.h"
#include "gil.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace viceroy;
using namespace viceroy::actor;

namespace {

using namespace std::chrono_literals;
using Seconds = std::optional<double>;

// Never destroyed: daemon threads may use it until the process is gone.
Node* the_node = nullptr;
unsigned node_born = 0;

Node& node(unsigned born = node_born) {
  if (the_node == nullptr || born != generation()) {
    throw std::runtime_error("this belongs to the process from which this one was forked");
  }
  return *the_node;
}

Node::Duration duration(Seconds seconds) {
  return std::chrono::duration_cast<Node::Duration>(
      std::chrono::duration<double>(std::min(seconds.value_or(1e9), 1e9)));
}

CallOptions call_options(bool settle, Seconds timeout) {
  return {settle, timeout ? std::optional(duration(timeout)) : std::nullopt};
}

// Waits without the GIL, and lets Python's signal handlers run. A signal that lands on another thread
// or during a spin does not end a wait, so `slice` bounds the delay.
template <class Attempt>
bool wait_for(Seconds timeout, Node::Duration slice, Attempt attempt) {
  if (attempt(0s)) return true;
  const auto deadline = net::Clock::now() + duration(timeout);
  for (auto left = duration(timeout); left > 0s; left = deadline - net::Clock::now()) {
    if (without_gil([&] { return attempt(std::min(left, slice)); })) return true;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return false;
}

nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// Whether a value is small and made only of built-in types, which marshal encodes several times faster than
// pickle.
bool is_plain(PyObject* value, Py_ssize_t& budget) {
  budget -= 128;
  if (budget < 0) return false;
  if (value == Py_None || PyLong_CheckExact(value) || PyBool_Check(value) || PyFloat_CheckExact(value))
    return true;
  if (PyUnicode_CheckExact(value) || PyBytes_CheckExact(value))
    return (budget -= PyObject_Length(value)) >= 0;
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
      if (!is_plain(PySequence_Fast_GET_ITEM(value, i), budget)) return false;
    }
    return true;
  }
  if (!PyDict_CheckExact(value)) return false;
  for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
    if (!is_plain(key.ptr(), budget) || !is_plain(item.ptr(), budget)) return false;
  }
  return true;
}

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::optional<nb::bytes> marshal_if_plain(nb::handle value) {
  Py_ssize_t budget = 32 << 10;
  if (!is_plain(value.ptr(), budget)) return std::nullopt;
  return nb::borrow<nb::bytes>(checked(PyMarshal_WriteObjectToString(value.ptr(), 4)));
}

// An encoded value.
struct Packed {
  nb::object bytes;
  Payload payload;

  static Packed of(const nb::bytes& bytes) {
    return {bytes, {{bytes.c_str(), bytes.size()}, nullptr, bytes.size()}};
  }
};

Packed pack(const nb::list& buffers) {
  std::vector<std::string_view> parts;
  std::size_t size = 0;
  for (const nb::handle buffer : buffers) {
    if (!PyMemoryView_Check(buffer.ptr())) throw nb::type_error("expected a memoryview");
    const Py_buffer* view = PyMemoryView_GET_BUFFER(buffer.ptr());
    size += parts.emplace_back(static_cast<const char*>(view->buf), view->len).size();
  }
  Node& sender = node();
  return {{}, {{}, without_gil([&] { return sender.pack(parts); }), size}};
}

// Exposes one part of a segment through the buffer protocol, and keeps it mapped while Python holds it.
struct Part {
  std::shared_ptr<net::Segment> segment;
  std::span<char> bytes;

  static int get_buffer(PyObject* self, Py_buffer* view, int flags) {
    const auto bytes = nb::inst_ptr<Part>(self)->bytes;
    return PyBuffer_FillInfo(view, self, bytes.data(), static_cast<Py_ssize_t>(bytes.size()), 0, flags);
  }
};

nb::object load(const Message& message) {
  const std::string& bytes = message.bytes;
  if (!message.segment && !bytes.starts_with('\x80')) {
    return checked(PyMarshal_ReadObjectFromString(bytes.data(), static_cast<Py_ssize_t>(bytes.size())));
  }
  const nb::object loads = nb::module_::import_("pickle").attr("loads");
  if (!message.segment) return loads(to_bytes(bytes));
  nb::list parts;
  for (const auto part : message.segment->parts()) {
    parts.append(checked(PyMemoryView_FromObject(nb::cast(Part{message.segment, part}).ptr())));
  }
  const nb::object buffers = nb::iter(parts);
  return loads(checked(PyIter_Next(buffers.ptr())), "buffers"_a = buffers);
}

// Where messages go. Kept by Python, so that a call converts nothing but its payload.
struct Route {
  Cast cast;

  Cast with(const Packed& packed) const {
    return {cast.header, cast.procs, packed.payload, cast.queue_limit};
  }
};

struct ProcList {
  Procs procs;
};

void bind_messages(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("SPAWN", Kind::spawn)
      .value("CALL", Kind::call)
      .value("STOP", Kind::stop)
      .value("CANCEL", Kind::cancel)
      .value("VALUE", Kind::value)
      .value("ERROR", Kind::error)
      .value("ENDED", Kind::ended)
      .value("REFUSED", Kind::refused)
      .value("DIRECTIVE", Kind::directive)
      .value("ORPHANED", Kind::orphaned)
      .value("PROBE", Kind::probe);

  static std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(&Part::get_buffer)}, {}}};
  const nb::class_<Part> part(module, "MessagePart", nb::type_slots(slots.data()));

  nb::class_<Packed>(module, "Packed")
      .def_static(
          "plain",
          [](nb::handle value) -> std::optional<Packed> {
            const auto bytes = marshal_if_plain(value);
            return bytes ? std::optional(Packed::of(*bytes)) : std::nullopt;
          },
          "value"_a.none())
      .def_static("small", &Packed::of)
      .def_static("large", &pack, nb::sig("def large(buffers: list[memoryview], /) -> Packed"));

  nb::class_<Directive>(module, "Directive")
      .def_ro("mesh", &Directive::mesh)
      .def_ro("ranks", &Directive::ranks)
      .def_ro("cause", &Directive::cause)
      .def_ro("restart_after", &Directive::restart_after);

  nb::class_<Message>(module, "Message")
      .def_prop_ro("kind", [](const Message& self) { return self.header.kind; })
      .def_prop_ro("rank", [](const Message& self) { return self.header.rank; })
      .def_prop_ro("actor", [](const Message& self) { return self.header.actor; })
      .def_prop_ro("port", [](const Message& self) { return self.header.port; })
      .def_prop_ro("selector", [](const Message& self) { return to_bytes(self.header.selector); })
      .def_prop_ro("handler_key",  // The same for messages of one kind, rank and selector.
                   [](const Message& self) {
                     const Header& header = self.header;
                     return to_bytes(wire::encode(header.kind) + wire::encode(header.rank) + header.selector);
                   })
      .def_prop_ro("raw", [](const Message& self) { return to_bytes(self.bytes); })
      .def_prop_ro("sender",
                   [](const Message& self) {
                     const ProcRef& ref = self.from->ref;
                     return std::pair(ref.host, std::pair(ref.id.mesh, ref.id.rank));
                   })
      .def_prop_ro("popped",  // As time.monotonic() has it.
                   [](const Message& self) {
                     return std::chrono::duration<double>(self.popped.time_since_epoch()).count();
                   })
      .def("reply_to_probe",
           [](const Message& self, std::string text) {
             node().reply_to_probe({self.header.port, std::move(text)});
           })
      .def("load", &load, nb::sig("def load(self) -> typing.Any"))
      .def("cause", [](const Message& self) { return wire::decode<Cause>(self.bytes); })
      .def("directive", [](const Message& self) { return wire::decode<Directive>(self.bytes); })
      .def("reply",
           [](const Message& self, const Packed& value) { node().reply(self, Kind::value, value.payload); })
      .def(
          "reply_if_plain",  // False if the value needs more than marshal. A one-way message gets no reply.
          [](const Message& self, nb::handle value) {
            const auto bytes = marshal_if_plain(value);
            if (bytes && self.header.port != 0) node().reply(self, Kind::value, Packed::of(*bytes).payload);
            return bytes.has_value();
          },
          "value"_a.none())
      .def("reply_error",
           [](const Message& self, const Packed& error) { node().reply(self, Kind::error, error.payload); });
}

void bind_waiting(nb::module_& module) {
  nb::class_<Notifier>(module, "Notifier")
      .def(nb::new_([] { return std::make_shared<Notifier>(); }))
      .def("fileno", &Notifier::fd)
      .def("take_tokens", &Notifier::take_tokens);

  nb::class_<Waitable>(module, "Waitable")
      .def(
          "wait",
          [](Waitable& self, std::size_t want, Seconds timeout) {
            Node& owner = node(self.born);
            return wait_for(timeout, 250ms, [&](auto left) { return owner.wait(self, want, left); });
          },
          "want"_a, "timeout"_a.none())
      .def("watch",
           [](Waitable& self, std::size_t want, Notifier& notifier, std::uint64_t token) {
             return node(self.born).watch(self, {notifier.shared_from_this(), token, want});
           })
      .def("unwatch", [](Waitable& self, std::uint64_t token) { node(self.born).unwatch(self, token); });

  nb::class_<Call, Waitable>(module, "Call")
      .def_ro("port", &Call::port)
      .def("replies", [](const Call& self, std::size_t first,
                         std::size_t count) { return node(self.born).replies(self, first, count); })
      .def("cancel", [](Call& self) { return node(self.born).cancel(self, "cancel"); });

  nb::class_<Queue, Waitable>(module, "Queue")
      .def_static("open", [] { return node().open_channel(); })
      .def_static("of_actor", [](MeshId actor) { return node().mailbox(actor); })
      .def_ro("id", &Queue::id)
      .def("depth", [](const Queue& self) { return node(self.born).depth(self); })
      .def("pop", [](Queue& self, std::size_t want) { return node(self.born).pop(self, want); })
      .def("next",
           [](Queue& self, bool read) {
             Node& owner = node(self.born);
             std::optional<Message> message;
             while (!(message = owner.pop(self, Queue::kAny))) {
               wait_for({}, 1h, [&](auto left) { return owner.wait(self, Queue::kAny, left, read); });
             }
             return std::move(*message);
           })
      .def("push_urgent",
           [](Queue& self, Kind kind, std::string bytes) {
             node(self.born).push_urgent(self, kind, std::move(bytes));
           })
      .def("end", [](Queue& self, const Cause& cause) { node(self.born).end_actor(self, cause); });
  module.attr("ANY") = Queue::kAny;
  module.attr("URGENT") = Queue::kUrgent;

  module.def(
      "wait_readable",
      [](int fd, Seconds timeout) {
        Node& owner = node();
        without_gil([&] { owner.wait_readable(fd, duration(timeout)); });
      },
      "fd"_a, "timeout"_a.none());
}

void bind_sending(nb::module_& module) {
  const nb::exception<QueueFull> full(module, "QueueFull", PyExc_RuntimeError);
  module.attr("NO_SENDER") = kNoSender;

  nb::class_<ProcList>(module, "ProcList")
      .def("__init__", [](ProcList* self, std::uint64_t mesh, const host::Strings& hosts,
                          std::uint32_t per_host, const Ranks& ranks) {
        auto procs = std::make_shared<std::vector<ProcRef>>();
        for (const std::uint32_t rank : ranks)
          procs->push_back({hosts.at(hosts.size() == 1 ? 0 : rank / per_host), {mesh, rank}});
        new (self) ProcList{procs};
      });

  nb::class_<Route>(module, "Route")
      .def(
          "__init__",
          [](Route* self, const ProcList& to, Kind kind, MeshId actor, const nb::bytes& selector,
             std::uint32_t rank, PortId port, std::size_t queue_limit) {
            const Header header{
                kind, false, rank, actor, kNoSender, port, {selector.c_str(), selector.size()}};
            new (self) Route{{header, to.procs, {}, queue_limit}};
          },
          "to"_a, "kind"_a, "actor"_a = 0, "selector"_a = nb::bytes(""), "rank"_a = 0, "port"_a = 0,
          "queue_limit"_a = SIZE_MAX)
      .def("send",
           [](const Route& self, const Packed& packed, MeshId sender) {
             Cast cast = self.with(packed);
             cast.header.sender = sender;
             node().send(cast);
           })
      .def(
          "call",
          [](const Route& self, const Packed& packed, bool settle, Seconds timeout) {
            return node().call(self.with(packed), call_options(settle, timeout));
          },
          "packed"_a, "settle"_a, "timeout"_a.none())
      .def(
          "wait_for_room",
          [](const Route& self, Seconds timeout) {
            Node& sender = node();
            return wait_for(timeout, 250ms, [&](auto left) { return sender.wait_for_room(self.cast, left); });
          },
          "timeout"_a.none())
      .def("first_ended", [](const Route& self) {
        return node().supervise(
            [&](Supervisor& all) { return all.first_ended(self.cast.header.actor, *self.cast.procs); });
      });

  module.def(
      "command_hosts",
      [](const host::Strings& hosts, std::vector<host::Command> commands, bool settle, Seconds timeout) {
        return node().command(hosts, std::move(commands), call_options(settle, timeout));
      },
      "hosts"_a, "commands"_a, "settle"_a, "timeout"_a.none());
}

void bind_supervision(nb::module_& module) {
  module.def("adopt_mesh", [](MeshId owner, MeshId mesh, const ProcList& members) {
    node().supervise([&](Supervisor& all) { all.adopt(owner, mesh, *members.procs); });
  });
  module.def("retire_mesh",
             [](MeshId mesh) { node().supervise([&](Supervisor& all) { all.retire(mesh); }); });
  module.def("forget_mesh",
             [](MeshId mesh) { node().supervise([&](Supervisor& all) { all.forget(mesh); }); });
  module.def("revive_ranks", [](MeshId mesh, const Ranks& ranks) {
    node().supervise([&](Supervisor& all) { all.revive(mesh, ranks); });
  });
  module.def("ended_ranks", [](MeshId mesh) {
    return node().supervise([&](Supervisor& all) { return all.ended_ranks(mesh); });
  });
  module.def("set_restart_policy", [](MeshId mesh, bool one_for_all, std::uint32_t attempts, double within,
                                      double backoff, double max_backoff) {
    const Policy policy{one_for_all, attempts, duration(within), duration(backoff), duration(max_backoff)};
    node().supervise([&](Supervisor& all) { all.set_policy(mesh, policy); });
  });
}

}  // namespace

void bind_actor(nb::module_& module) {
  // Mailboxes and pending calls are held by daemon threads, which never end.
  nb::set_leak_warnings(false);
  bind_messages(module);
  bind_waiting(module);
  bind_sending(module);
  bind_supervision(module);
  module.def("start_node",
             [](std::string host, std::uint64_t mesh, std::uint32_t rank, int agent, bool expendable) {
               the_node = new Node({std::move(host), {mesh, rank}}, Fd(agent), expendable);
               node_born = generation();
             });
  module.def("count_debugged", [](int change) { return debugged += change; });
  module.def("flush_node", [](double timeout) {
    Node& flushed = node();
    without_gil([&] { flushed.flush(duration(timeout)); });
  });
}
