// The encoding of protocol messages: little-endian numbers, and counted strings and vectors.
// A struct takes part by listing its members with VICEROY_FIELDS.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/error.h"

#define VICEROY_FIELDS(...)                       \
  auto fields() { return std::tie(__VA_ARGS__); } \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace viceroy::wire {

static_assert(std::endian::native == std::endian::little);

template <class T, template <class...> class Template>
inline constexpr bool is = false;
template <template <class...> class Template, class... Args>
inline constexpr bool is<Template<Args...>, Template> = true;

template <class T>
inline constexpr bool is_array = false;
template <class T, std::size_t kSize>
inline constexpr bool is_array<std::array<T, kSize>> = true;

template <class T>
void put(std::string& out, const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    put(out, static_cast<std::uint32_t>(value.size()));
    out += value;
  } else if constexpr (is<T, std::vector>) {
    put(out, static_cast<std::uint32_t>(value.size()));
    for (const auto& item : value) put(out, item);
  } else if constexpr (is_array<T>) {
    for (const auto& item : value) put(out, item);
  } else if constexpr (is<T, std::optional>) {
    put(out, value.has_value());
    if (value) put(out, *value);
  } else if constexpr (is<T, std::variant>) {
    put(out, static_cast<std::uint8_t>(value.index()));
    std::visit([&](const auto& item) { put(out, item); }, value);
  } else if constexpr (!std::is_empty_v<T>) {
    std::apply([&](const auto&... field) { (put(out, field), ...); }, value.fields());
  }
}

inline std::string_view take(std::string_view& in, std::size_t size) {
  if (size > in.size()) throw Malformed("message is cut short");
  const std::string_view taken = in.substr(0, size);
  in.remove_prefix(size);
  return taken;
}

// Reads one value from the front of `in`. Throws Malformed.
template <class T>
T get(std::string_view& in) {
  T value{};
  if constexpr (std::is_same_v<T, bool>) {
    value = get<std::uint8_t>(in) != 0;
  } else if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    take(in, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = take(in, get<std::uint32_t>(in));
  } else if constexpr (is<T, std::vector>) {
    // Nothing is reserved, or a peer could exhaust our memory just by claiming a large count.
    for (auto count = get<std::uint32_t>(in); count > 0; --count) {
      value.push_back(get<typename T::value_type>(in));
    }
  } else if constexpr (is_array<T>) {
    for (auto& item : value) item = get<typename T::value_type>(in);
  } else if constexpr (is<T, std::optional>) {
    if (get<bool>(in)) value = get<typename T::value_type>(in);
  } else if constexpr (is<T, std::variant>) {
    const std::size_t index = get<std::uint8_t>(in);
    if (index >= std::variant_size_v<T>) throw Malformed("unknown kind of message");
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      ((I == index ? void(value.template emplace<I>(get<std::variant_alternative_t<I, T>>(in))) : void()),
       ...);
    }(std::make_index_sequence<std::variant_size_v<T>>());
  } else if constexpr (!std::is_empty_v<T>) {
    std::apply([&](auto&... field) { ((field = get<std::remove_cvref_t<decltype(field)>>(in)), ...); },
               value.fields());
  }
  return value;
}

template <class T>
std::string encode(const T& value) {
  std::string out;
  put(out, value);
  return out;
}

template <class T>
T decode(std::string_view in) {
  T value = get<T>(in);
  if (!in.empty()) throw Malformed("message has bytes left over");
  return value;
}

}  // namespace viceroy::wire
