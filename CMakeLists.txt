cmake_minimum_required(VERSION 3.24)
project(truetile VERSION 0.1.0 LANGUAGES CXX)

option(TRUETILE_PYTHON "Build the Python extension" OFF)
option(TRUETILE_TESTS "Build the C++ tests" OFF)
option(TRUETILE_SANITIZE "Build with ASan and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(TRUETILE_WARNINGS -Wall -Wextra -Wno-missing-field-initializers)
if(TRUETILE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.cuh kernels/*.hpp)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_kernels.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DKERNELS=${PROJECT_SOURCE_DIR}/kernels -DOUTPUT=${embedded}
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_files} cmake/embed_kernels.cmake cmake/wgmma_shapes.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "src/cpu/block_kernels\\.cpp$")
add_library(truetile STATIC ${sources} ${embedded})
add_library(truetile::truetile ALIAS truetile)
target_compile_features(truetile PUBLIC cxx_std_20)
target_include_directories(truetile PUBLIC include PRIVATE src kernels)
target_compile_definitions(truetile PRIVATE TRUETILE_VERSION="${PROJECT_VERSION}")
target_compile_options(truetile PRIVATE ${TRUETILE_WARNINGS})
find_package(Threads REQUIRED)
target_link_libraries(truetile PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# One build serves every processor: src/cpu/dispatch.cpp picks among these at run time.
function(add_block_kernels isa)
  add_library(truetile_${isa} OBJECT src/cpu/block_kernels.cpp)
  target_include_directories(truetile_${isa} PRIVATE src)
  target_compile_definitions(truetile_${isa} PRIVATE TRUETILE_ISA=${isa} TRUETILE_ISA_NAME="${isa}")
  target_compile_options(truetile_${isa} PRIVATE ${TRUETILE_WARNINGS} -O3 -ffp-contract=fast ${ARGN})
  target_sources(truetile PRIVATE $<TARGET_OBJECTS:truetile_${isa}>)
endfunction()
add_block_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_block_kernels(avx2 -mavx2 -mfma)
  add_block_kernels(avx512 -mavx512f -mfma)
endif()

if(TRUETILE_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(TRUETILE_TESTS)
  enable_testing()
  add_subdirectory(tests/core)
endif()
