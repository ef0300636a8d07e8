// NVRTC and hipRTC, which differ only in their names.
#pragma once

#include "base/library.h"

namespace viceroy::gpu {

struct CompilerCalls {
  int (*create)(void** program, const char* source, const char* name, int header_count,
                const char* const* headers, const char* const* header_names) = nullptr;
  int (*compile)(void* program, int option_count, const char* const* options) = nullptr;
  int (*image_size)(void* program, std::size_t* size) = nullptr;
  int (*image)(void* program, char* bytes) = nullptr;
  int (*log_size)(void* program, std::size_t* size) = nullptr;
  int (*log)(void* program, char* text) = nullptr;
  int (*destroy)(void** program) = nullptr;

  // Returns the image, or throws the compiler's messages.
  std::string run(const char* source, const std::vector<std::string>& options) const {
    void* program = nullptr;
    if (create(&program, source, "viceroy.cu", 0, nullptr, nullptr) != 0)
      throw std::runtime_error("the GPU's compiler would not start");
    std::vector<const char*> pointers;
    pointers.reserve(options.size());
    for (const std::string& option : options) pointers.push_back(option.c_str());
    const bool compiled = compile(program, static_cast<int>(pointers.size()), pointers.data()) == 0;
    std::size_t size = 0;
    (compiled ? image_size : log_size)(program, &size);
    std::string result(size, '\0');
    if (size > 0) (compiled ? image : log)(program, result.data());
    destroy(&program);
    if (!compiled) throw std::runtime_error("could not compile with " + options.at(0) + ": " + result);
    return result;
  }
};

}  // namespace viceroy::gpu

// For lists of the form X(member, name). It fills `calls` from `library`.
#define VICEROY_BIND_COMPILER_CALL(member, name) library.bind(#name, calls.member);
