// Libraries that are opened at run time, so that one build serves machines with and without them.
#pragma once

#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace viceroy {

// It stays loaded for ever.
class Library {
 public:
  // The file of a loaded library whose name starts so. Wheels add a hash to the names of theirs.
  static std::optional<std::filesystem::path> loaded(const std::string& stem);

  // Adopts a loaded `stem`. Otherwise it tries each of `suffixes` in each of `folders`, where an empty folder
  // is the loader's own path. Throws std::runtime_error.
  Library(const std::string& stem, const std::vector<std::string>& suffixes,
          const std::vector<std::filesystem::path>& folders = {""});

  const std::filesystem::path& path() const { return path_; }

  // False if it is missing.
  template <class Function>
  bool find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(symbol(name));
    return function != nullptr;
  }

  template <class Function>
  void bind(const char* name, Function*& function) const {
    if (!find(name, function)) throw std::runtime_error(path_.string() + " is too old: it has no " + name);
  }

 private:
  void* symbol(const char* name) const;

  void* handle_ = nullptr;
  std::filesystem::path path_;
};

}  // namespace viceroy

// For lists of the form X(result, name, parameters...). The last two fill `api` from `library`.
#define VICEROY_DECLARE_CALL(result, name, ...) result (*name)(__VA_ARGS__) = nullptr;
#define VICEROY_BIND_CALL(result, name, ...) library.bind(#name, api.name);
#define VICEROY_FIND_CALL(result, name, ...) library.find(#name, api.name);
