cmake_minimum_required(VERSION 3.24)
project(truetile_example LANGUAGES CXX)

if(NOT TARGET truetile::truetile) # as it is after add_subdirectory
  find_package(truetile 0.1 REQUIRED)
endif()
add_executable(example example.cpp)
target_link_libraries(example PRIVATE truetile::truetile)

# truetile needs no toolkit. The example takes its GPU memory from one, and NVRTC at run time.
find_package(CUDAToolkit 12 QUIET)
if(TARGET CUDA::cudart_static AND TARGET CUDA::nvrtc)
  target_compile_definitions(example PRIVATE EXAMPLE_HAS_CUDA)
  target_link_libraries(example PRIVATE CUDA::cudart_static)
  set_target_properties(example PROPERTIES BUILD_RPATH $<TARGET_FILE_DIR:CUDA::nvrtc>)
  # NVRTC loads a library of its own, which it finds through our RPATH but not through a RUNPATH.
  target_link_options(example PRIVATE LINKER:--disable-new-dtags)
endif()
