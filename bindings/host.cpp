#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "gil.h"
#include "host/agent_monitor.h"
#include "host/process.h"
#include "net/interfaces.h"
#include "net/socket.h"
#include "shape/slice.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace viceroy;
using namespace viceroy::host;

namespace {

nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }
std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// A path in an error need not be valid UTF-8.
nb::str to_text(const std::string& text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

// Paths and variables are bytes, as the system has them.
using Names = std::vector<nb::bytes>;
Strings from_names(const Names& names) {
  Strings strings;
  for (const nb::bytes& name : names) strings.push_back(from_bytes(name));
  return strings;
}
Names to_names(const Strings& strings) {
  Names names;
  for (const std::string& text : strings) names.push_back(to_bytes(text));
  return names;
}

void bind_slice(nb::module_& module) {
  using shape::Index;
  using shape::Slice;
  using State = std::tuple<Index, std::vector<Index>, std::vector<Index>>;
  nb::class_<Slice>(module, "Slice")
      .def(nb::init<Index, std::vector<Index>, std::vector<Index>>(), nb::kw_only(), "offset"_a, "sizes"_a,
           "strides"_a)
      .def_static("new_row_major", &Slice::row_major, "sizes"_a)
      .def_prop_ro("offset", &Slice::offset)
      .def_prop_ro("sizes", &Slice::sizes)
      .def_prop_ro("strides", &Slice::strides)
      .def("__len__", &Slice::count)
      .def("__iter__",
           [](const Slice& self) { return nb::typed<nb::iterator, Index>(nb::iter(nb::cast(self.ranks()))); })
      .def("__eq__",
           [](const Slice& self, nb::handle other) {
             return nb::isinstance<Slice>(other) && self == nb::cast<Slice>(other);
           })
      .def("__hash__", [](const Slice& self) { return self.offset() + self.count(); })
      .def("__getstate__",
           [](const Slice& self) { return State(self.offset(), self.sizes(), self.strides()); })
      .def("__setstate__",
           [](Slice& self, const State& state) { new (&self) Slice(std::make_from_tuple<Slice>(state)); })
      .def("ranks", &Slice::ranks)
      .def("pick", &Slice::pick)
      .def("range", &Slice::range)
      .def("split", &Slice::split)
      .def("flatten", &Slice::flatten);
}

}  // namespace

void bind_host(nb::module_& module) {
  bind_slice(module);

  nb::class_<Cause>(module, "Cause")
      .def(
          "__init__",
          [](Cause* self, std::string text, bool fault, std::optional<std::string> traceback,
             std::optional<int> signal, std::optional<int> exit_code) {
            new (self)
                Cause{fault, std::move(text), std::move(traceback), signal, exit_code, getpid(), hostname()};
          },
          "text"_a, "fault"_a = true, "traceback"_a = nb::none(), "signal"_a = nb::none(),
          "exit_code"_a = nb::none())
      .def_ro("fault", &Cause::fault)
      .def_prop_ro("text", [](const Cause& self) { return to_text(self.text); })
      .def_ro("traceback", &Cause::traceback)
      .def_ro("signal", &Cause::signal)
      .def_ro("exit_code", &Cause::exit_code)
      .def_ro("pid", &Cause::pid)
      .def_ro("host", &Cause::host)
      .def_prop_ro("log", [](const Cause& self) { return to_names(self.log); });

  nb::class_<Launch>(module, "Launch")
      .def(
          "__init__",
          [](Launch* self, const Names& command, const nb::bytes& program, const std::optional<Names>& env,
             const Names& extra_env, const nb::bytes& directory, const Names& path, Strings preload,
             bool preload_if_warm, bool fresh) {
            new (self) Launch{from_names(command),   from_bytes(program),   {},
                              from_names(extra_env), from_bytes(directory), from_names(path),
                              std::move(preload),    preload_if_warm,       fresh};
            if (env) self->env = from_names(*env);
          },
          "command"_a, "program"_a, "env"_a.none(), "extra_env"_a, "directory"_a, "path"_a, "preload"_a,
          "preload_if_warm"_a, "fresh"_a)
      .def_prop_ro("env", [](const Launch& self) { return to_names(self.env.value_or(Strings())); })
      .def_prop_ro("directory", [](const Launch& self) { return to_bytes(self.directory); })
      .def_prop_ro("path", [](const Launch& self) { return to_names(self.path); })
      .def_ro("preload", &Launch::preload);

  nb::class_<Access>(module, "Access")
      .def_static("nobody", [] { return Access(); })
      .def_static("anyone", [] { return Access{.open = true}; })
      .def_static("holders_of", [](const nb::bytes& ca, const nb::bytes& private_key) {
        const net::Credentials credentials{from_bytes(ca), from_bytes(private_key)};
        const net::TlsContext checked(credentials);
        return Access{credentials};
      });

  nb::class_<Command>(module, "HostCommand")
      .def_static("attach",
                  [](std::string address, Access access, bool gateway, std::uint32_t patience_ms,
                     std::uint32_t timeout_ms, std::string via) {
                    return Command{.what = Attach{std::move(address), std::move(access), gateway, patience_ms,
                                                  timeout_ms, std::move(via)}};
                  })
      .def_static("spawn",
                  [](std::uint64_t mesh, std::vector<std::uint32_t> ranks, Launch launch,
                     const nb::bytes& setup, std::uint32_t start_timeout_ms, std::uint32_t frozen_timeout_ms,
                     bool capture, std::uint32_t tail_lines, std::string file_stem, std::uint32_t lease_ms,
                     std::string name, const nb::bytes& journal) {
                    return Command{.what = Spawn{mesh, std::move(ranks), std::move(launch), from_bytes(setup),
                                                 start_timeout_ms, frozen_timeout_ms, capture, tail_lines,
                                                 std::move(file_stem), lease_ms, std::move(name),
                                                 from_bytes(journal)}};
                  })
      .def_static("stop",
                  [](std::uint64_t mesh, std::vector<std::uint32_t> ranks, std::uint32_t grace_ms) {
                    return Command{.what = Stop{mesh, std::move(ranks), grace_ms}};
                  })
      .def_static("stream",
                  [](std::uint64_t mesh, std::uint64_t port) { return Command{.what = Stream{mesh, port}}; })
      .def_static("claim",
                  [](std::uint64_t mesh, std::uint64_t term) { return Command{.what = Claim{mesh, term}}; })
      .def_static(
          "inspect",
          [](std::string prefix, std::string question, std::uint32_t patience_ms, int signal, bool output) {
            return Command{.what =
                               Inspect{std::move(prefix), std::move(question), patience_ms, signal, output}};
          })
      .def_static("describe", [] { return Command{.what = Describe{}}; })
      .def_static("shutdown", [] { return Command{.what = Shutdown{}}; });

  nb::class_<Assignment>(module, "Assignment")
      .def_prop_ro("host", [](const Assignment& self) { return self.self.host; })
      .def_prop_ro("mesh", [](const Assignment& self) { return self.self.id.mesh; })
      .def_prop_ro("rank", [](const Assignment& self) { return self.self.id.rank; })
      .def_ro("crash_fd", &Assignment::crash_fd)
      .def_ro("launch", &Assignment::launch)
      .def_prop_ro("setup", [](const Assignment& self) { return to_bytes(self.setup); });

  module.def("read_rows", [](const nb::bytes& answer) {
    std::vector<Names> rows;
    for (const Strings& row : wire::decode<std::vector<Strings>>(from_bytes(answer)))
      rows.push_back(to_names(row));
    return rows;
  });
  module.def("interface_addresses", &net::interface_addresses);
  module.def("unique_address", &net::unique_address);
  module.def("await_assignment", &await_assignment);
  module.def("decline_forks", &decline_forks);
  module.def("serve_forks", [](const Strings& read, const nb::typed<nb::callable, bool()>& is_current) {
    return serve_forks(read, {[&] { return nb::cast<bool>(is_current()); }, PyOS_BeforeFork,
                              PyOS_AfterFork_Parent, PyOS_AfterFork_Child});
  });
  module.def("listen", [](const std::string& address) {
    try {
      return net::listen_socket(address).release();
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
      throw nb::python_error();
    }
  });
  module.def("with_bound_port", &net::with_bound_port);
  module.def("make_credentials", [] {
    const net::Credentials made = net::make_credentials();
    return std::pair(to_bytes(made.ca), to_bytes(made.private_key));
  });
  module.def(
      "start_agent",
      [](const Names& command, std::string address, int listener, Access access, const Names& proc_command,
         const Names& path, std::optional<std::uint64_t> client, std::string build) {
        AgentOptions options{std::move(address), std::move(access), from_names(proc_command),
                             from_names(path)};
        options.build = std::move(build);
        if (client) options.client = ProcId{*client, 0};
        auto [pid, socket] = start_agent_monitor(from_names(command), std::move(options), Fd(listener));
        return std::pair(pid, socket.release());
      },
      "command"_a, "address"_a, "listener"_a, "access"_a, "proc_command"_a, "path"_a, "client"_a.none(),
      "build"_a);
  module.def("run_agent_monitor", [] { return without_gil(run_agent_monitor); });
}
