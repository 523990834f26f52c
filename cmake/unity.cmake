# Most of a small file's compile time goes to headers and templates that its neighbours use too, so
# the files of a layer are compiled as one. A layer is a folder, or in src/ops/<op>/ a file name.
# Files still include what they use: `make lint` parses each alone, with -DCMAKE_UNITY_BUILD=OFF.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON) # for ccache

function(truetile_unite_by_layer target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source ${ARGN})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    if(source MATCHES "/src/ops/[^/]+/(cpu|plan)[^/]*$")
      set(group ${CMAKE_MATCH_1})
    elseif(source MATCHES "/src/ops/[^/]+/api[^/]*$")
      set(group ops)
    elseif(source MATCHES "/src/ops/[^/]+/[^/]*$")
      set(group gpu)
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
