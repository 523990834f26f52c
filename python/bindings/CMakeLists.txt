find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# Optimising for speed wins back the host time that the stable ABI costs each call.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_DOMAIN truetile NB_SUPPRESS_WARNINGS ${sources})
target_compile_options(_core PRIVATE ${TRUETILE_WARNINGS})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/kernels)
target_link_libraries(_core PRIVATE truetile)
install(TARGETS _core LIBRARY DESTINATION truetile COMPONENT python)
