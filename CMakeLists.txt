cmake_minimum_required(VERSION 3.24)
project(viceroy LANGUAGES CXX)

option(VICEROY_PYTHON "Build the Python extension" ON)
option(VICEROY_TESTS "Build the core's tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
if(VICEROY_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

# The system's Boost headers if they are new enough, or else those of the pinned build requirement.
find_package(Boost 1.81 CONFIG QUIET)
if(NOT Boost_FOUND)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m cmeel cmake
                  OUTPUT_VARIABLE Boost_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(Boost 1.81 CONFIG REQUIRED)
endif()

add_library(viceroy_warnings INTERFACE)
target_compile_options(viceroy_warnings INTERFACE -Wall -Wextra -Wno-missing-field-initializers)

# Parsing these takes longer than compiling many of the files that include them, so each target does it once.
set(standard_headers <algorithm> <array> <atomic> <chrono> <condition_variable> <deque> <functional> <list> <map>
                     <memory> <mutex> <numeric> <optional> <set> <span> <string> <thread> <unordered_map>
                     <unordered_set> <variant> <vector>)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS core/*.cpp)
add_library(viceroy_core STATIC ${core_sources})
target_include_directories(viceroy_core PUBLIC core)
target_precompile_headers(viceroy_core PRIVATE ${standard_headers})
set_source_files_properties(core/memory/host_processor.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                            COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-trapping-math")
target_link_libraries(viceroy_core PUBLIC Threads::Threads viceroy_warnings PRIVATE Boost::headers ${CMAKE_DL_LIBS})

# Without OpenSSL's headers everything but TLS between hosts still works.
find_package(OpenSSL 3)
if(OpenSSL_FOUND)
  set_source_files_properties(core/net/tls.cpp PROPERTIES COMPILE_DEFINITIONS VICEROY_TLS)
  target_link_libraries(viceroy_core PRIVATE OpenSSL::SSL)
endif()

if(VICEROY_PYTHON)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
  nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_core PRIVATE viceroy_core)
  target_precompile_headers(_core PRIVATE <nanobind/nanobind.h> ${standard_headers})
  if(SKBUILD)
    set(package_dir "${PROJECT_BINARY_DIR}")
    install(FILES $<TARGET_FILE:_core> "${package_dir}/_core.pyi" DESTINATION viceroy)
  else()
    set(package_dir "${PROJECT_SOURCE_DIR}/src/viceroy")
  endif()
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package_dir}")
  # Type stubs come from the bindings themselves, so that they cannot drift. The package folder goes
  # last on the path, where its modules cannot shadow the standard library's.
  add_custom_command(TARGET _core POST_BUILD VERBATIM COMMAND "${Python_EXECUTABLE}" -c
    "import sys; sys.path.append(sys.argv[1]); from nanobind import stubgen; stubgen.main(['-qPm', '_core', '-o', sys.argv[1] + '/_core.pyi'])"
    "${package_dir}")
endif()

if(VICEROY_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/core/*.cpp)
  add_executable(core_tests ${test_sources})
  target_compile_options(core_tests PRIVATE -O0)
  target_precompile_headers(core_tests PRIVATE <gtest/gtest.h> <future> <random> ${standard_headers})
  target_link_libraries(core_tests PRIVATE viceroy_core GTest::gtest_main)
  # The stand-in for the HIP runtime, as each major release. It serves as hipRTC too.
  foreach(major 6 7)
    add_library(hip_${major} MODULE tests/hip/runtime.cpp tests/hip/compiler.cpp)
    target_compile_definitions(hip_${major} PRIVATE HIP_MAJOR=${major})
    target_compile_options(hip_${major} PRIVATE -O0 -fvisibility=default)
    target_include_directories(hip_${major} PRIVATE core)
    target_link_libraries(hip_${major} PRIVATE viceroy_warnings Threads::Threads ${CMAKE_DL_LIBS})
    set_target_properties(hip_${major} PROPERTIES OUTPUT_NAME amdhip64 SUFFIX .so.${major}
                          LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/hip-${major}/lib")
    add_custom_command(TARGET hip_${major} POST_BUILD COMMAND "${CMAKE_COMMAND}" -E create_symlink
                       libamdhip64.so.${major} "${PROJECT_BINARY_DIR}/hip-${major}/lib/libhiprtc.so.${major}")
  endforeach()
  # Its users compile it for themselves. It is here for the linters.
  add_executable(delay EXCLUDE_FROM_ALL tests/network/delay.cpp)
  file(GLOB simulation_sources CONFIGURE_DEPENDS tests/simulation/*.cpp)
  add_executable(simulate ${simulation_sources})
  target_link_libraries(simulate PRIVATE viceroy_core)
  target_precompile_headers(simulate PRIVATE <iostream> ${standard_headers})
endif()
