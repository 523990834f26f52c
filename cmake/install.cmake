# What find_package(truetile) needs. It is a component of its own, which a wheel leaves out.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/truetile)
install(TARGETS truetile EXPORT truetile-targets
        ARCHIVE COMPONENT cpp
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/truetile TYPE INCLUDE COMPONENT cpp)
install(EXPORT truetile-targets NAMESPACE truetile:: DESTINATION ${package_dir} COMPONENT cpp)

# Before 1.0, a minor version may change the API.
set(version_file ${PROJECT_BINARY_DIR}/truetile-config-version.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMinorVersion)
install(FILES cmake/truetile-config.cmake ${version_file} DESTINATION ${package_dir} COMPONENT cpp)
