// What the bindings of the lighthouse and of its members share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "net/link.h"
#include "protocol/events.h"

namespace viceroy::bindings {

namespace nb = nanobind;

using Fields = nb::typed<nb::dict, nb::str, nb::any>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
// A job's `ca` and `private_key`. Without them a network link admits anyone.
using Pems = std::optional<std::pair<nb::bytes, nb::bytes>>;

ft::Duration duration(double seconds);
net::Limits limits_for(const Pems& credentials);
using Lists = std::vector<std::vector<std::uint64_t>>;  // Pairs of a first and an end.
Lists lists_of(const ft::Ranges& ranges);
ft::Ranges ranges_of(nb::handle lists);
Fields describe(const ft::Event& event);
ft::Record record_from(const Fields& commit);

}  // namespace viceroy::bindings
