# Writes OUTPUT, a C++ file that holds the text of every file under KERNELS, and a digest of the
# host code beside that folder. Run with cmake -P.
include(${CMAKE_CURRENT_LIST_DIR}/wgmma_shapes.cmake)

set(entries "")
function(embed name text)
  set(entries "${entries}    {\"${name}\", R\"embedded(${text})embedded\"sv},\n" PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE names RELATIVE ${KERNELS} ${KERNELS}/*.cuh ${KERNELS}/*.hpp)
foreach(name ${names})
  file(READ ${KERNELS}/${name} text)
  embed(${name} "${text}")
endforeach()
file(READ ${KERNELS}/../include/truetile/format.hpp text)
embed(truetile/format.hpp "${text}")
truetile_wgmma_shapes(text)
embed(ptx/wgmma_shapes.cuh "${text}")

set(digests "")
file(GLOB_RECURSE host_files ${KERNELS}/../include/*.hpp ${KERNELS}/../src/*.[ch]pp)
foreach(path ${host_files})
  file(SHA256 ${path} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest "${digests}")

file(WRITE ${OUTPUT} "#include \"runtime/sources.hpp\"
namespace truetile::runtime {
using namespace std::string_view_literals;  // counting the characters would pass GCC's constexpr limit
std::span<const EmbeddedFile> embedded_files() {
  static constexpr EmbeddedFile kFiles[] = {
${entries}  };
  return kFiles;
}
std::string_view host_sources_digest() { return \"${digest}\"; }
}
")
