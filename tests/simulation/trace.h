// Messages and events as text, for the replay of one seed.
#pragma once

#include <cxxabi.h>

#include <cstring>
#include <iostream>
#include <memory>

#include "protocol/events.h"

namespace viceroy::simulation {

template <class T>
void print(const T& value) {
  if constexpr (wire::is<T, std::variant>) {
    std::visit([](const auto& item) { print(item); }, value);
  } else if constexpr (wire::is<T, std::optional>) {
    value ? print(*value) : print("-");
  } else if constexpr (std::is_same_v<T, memory::Sketch>) {
    print(value.checksum % 1000);
  } else if constexpr (wire::is<T, std::vector>) {
    print("[");
    for (const auto& item : value) print(item);
    print("]");
  } else if constexpr (std::is_same_v<T, std::string>) {
    std::cout << (value.find('\0') == std::string::npos ? value : "...") << ' ';
  } else if constexpr (std::is_enum_v<T>) {
    print(static_cast<int>(value));
  } else if constexpr (requires { std::cout << value; }) {
    std::cout << value << ' ';
  } else {
    const std::unique_ptr<char, decltype(&std::free)> name(
        abi::__cxa_demangle(typeid(T).name(), nullptr, nullptr, nullptr), std::free);
    std::cout << std::strrchr(name.get(), ':') + 1 << '(';
    if constexpr (requires { value.fields(); }) {
      std::apply([](const auto&... field) { (print(field), ...); }, value.fields());
    } else {
      if constexpr (requires { value.replica; }) print(value.replica);
      if constexpr (requires { value.reason; }) print(value.reason);
    }
    print(")");
  }
}

}  // namespace viceroy::simulation
