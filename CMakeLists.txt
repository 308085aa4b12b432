# Builds csrc/ once for each instruction set, as the modules _fastbdl.<isa>. Separate modules keep
# wide instructions out of code that an older processor runs; the loader imports the best one.
cmake_minimum_required(VERSION 3.18)
project(fastbdl LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR NOT Python_FOUND)
  message(WARNING "The native kernels need GCC or Clang, and Python's headers. Without them, "
                  "fastbdl runs CPU tensors on its slower reference backend.")
  return()
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(FASTBDL_ISAS baseline avx2 avx512 CACHE STRING "Instruction sets to build")
else()
  set(FASTBDL_ISAS baseline CACHE STRING "Instruction sets to build")
endif()
option(FASTBDL_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(flags_baseline "")
set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
# AVX-512's lanes and tiles on any processor, so that tests reach them everywhere.
set(flags_wide -DFASTBDL_WIDE -Wno-psabi -O1 -fno-inline-functions-called-once)

set(CMAKE_CXX_STANDARD 20)
find_package(nanobind CONFIG REQUIRED)
# On Linux the module joins the OpenMP pool that torch has loaded. On macOS a second runtime aborts.
if(NOT APPLE)
  find_package(OpenMP REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
foreach(isa IN LISTS FASTBDL_ISAS)
  nanobind_add_module(${isa} NOMINSIZE NOSTRIP ${sources})
  set_target_properties(${isa} PROPERTIES LIBRARY_OUTPUT_DIRECTORY _fastbdl)
  target_compile_definitions(${isa} PRIVATE FASTBDL_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${flags_${isa}} -Wall -Wextra -ffp-contract=fast -fno-math-errno)
  if(TARGET OpenMP::OpenMP_CXX)
    target_link_libraries(${isa} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  if(FASTBDL_SANITIZE)
    target_compile_options(${isa} PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${isa} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${isa} LIBRARY DESTINATION _fastbdl)
endforeach()
