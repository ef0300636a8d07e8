#pragma once

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateIgnoreReadsBegin(const char* file, int line);
extern "C" void AnnotateIgnoreReadsEnd(const char* file, int line);
#endif

namespace viceroy::memory {

// Reads a region while its owner may be changing it. That race is by design, since the version is checked
// afterwards, so the thread sanitizer is told to pass over these reads. It still checks the writes.
template <class Function>
auto read_unguarded(Function function) {
#ifdef __SANITIZE_THREAD__
  struct Scope {
    Scope() { AnnotateIgnoreReadsBegin(__FILE__, __LINE__); }
    ~Scope() { AnnotateIgnoreReadsEnd(__FILE__, __LINE__); }
  } const scope;
#endif
  return function();
}

}  // namespace viceroy::memory
