#include "base/library.h"

#include <dlfcn.h>
#include <link.h>

namespace viceroy {

std::optional<std::filesystem::path> Library::loaded(const std::string& stem) {
  std::vector<std::filesystem::path> all;
  ::dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* list) {
        static_cast<decltype(all)*>(list)->emplace_back(info->dlpi_name);
        return 0;
      },
      &all);
  for (const auto& path : all) {
    const std::string name = path.filename();
    if (name.starts_with(stem + ".so")) return path;
    // The suffix must be a hash, or another library such as libnvrtc-builtins would match.
    if (name.starts_with(stem + "-") &&
        name.find_first_not_of("0123456789abcdef", stem.size() + 1) == name.find(".so"))
      return path;
  }
  return {};
}

Library::Library(const std::string& stem, const std::vector<std::string>& suffixes,
                 const std::vector<std::filesystem::path>& folders) {
  if (const auto path = loaded(stem)) handle_ = ::dlopen(path->c_str(), RTLD_NOW | RTLD_NOLOAD);
  std::string error;
  for (const auto& folder : folders) {
    for (const std::string& suffix : suffixes) {
      if (handle_) break;
      handle_ = ::dlopen((folder / (stem + suffix)).c_str(), RTLD_NOW);
      if (handle_) break;
      // Prefer the error of a file that exists and will not load: it says more than "not found".
      const std::string text = ::dlerror();
      if (error.empty() || text.find(stem + suffix + ": cannot open") == std::string::npos) error = text;
    }
  }
  if (!handle_) throw std::runtime_error("cannot load " + stem + ": " + error);
  const link_map* map = nullptr;
  path_ = ::dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : stem;
}

void* Library::symbol(const char* name) const { return ::dlsym(handle_, name); }

}  // namespace viceroy
