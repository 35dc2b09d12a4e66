# What the HIP back end and the tests' emulator share: the pinned clang, and the files that it compiles.
set(SLUICE_HIP_KNOWN_ARCHS gfx942 gfx950 gfx1100 gfx1151 gfx1201)
set(SLUICE_HIP_TOOLS ${SLUICE_DEPS_DIR}/hip/bin)
foreach(arch IN LISTS SLUICE_HIP_ARCHS)
  if(NOT arch IN_LIST SLUICE_HIP_KNOWN_ARCHS)
    message(FATAL_ERROR "SLUICE_HIP_ARCHS has ${arch}, which is not one of ${SLUICE_HIP_KNOWN_ARCHS}")
  endif()
endforeach()
if(NOT EXISTS ${SLUICE_HIP_TOOLS}/clang++-22)
  message(FATAL_ERROR "${SLUICE_HIP_TOOLS}/clang++-22 is missing. Run tools/setup/install hip, or use ./run.")
endif()

# Paths in ops/cuda, with no suffix. The miss report's kernels wait on the host, which HIP's may not, and the
# batched GEMV needs NVIDIA's tensor cores for bytes.
sluice_glob(SLUICE_PORTABLE_KERNELS ${PROJECT_SOURCE_DIR}/src/ops/cuda *.cu)
list(TRANSFORM SLUICE_PORTABLE_KERNELS REPLACE "^.*/src/ops/cuda/(.+)\\.cu$" "\\1")
list(FILTER SLUICE_PORTABLE_KERNELS EXCLUDE REGEX "^hopper/|miss_report|batched_gemv")

# All that a kernel might include, since clang lists no dependencies when it compiles for a GPU alone.
sluice_glob(kernel_headers ${PROJECT_SOURCE_DIR}/src *.cuh *.h *.inc)
list(FILTER kernel_headers INCLUDE REGEX "/src/(base/(bump_allocator|error|numeric)\\.h|types/.+|ops/([^/]+|cuda/.+|hip/.+))$")

# Defines one way to compile the kernels' files, such as for one chip, by clang's options.
function(sluice_clang_variant variant)
  set(compiler ${SLUICE_HIP_TOOLS}/clang++-22 --target=x86_64-linux-gnu ${ARGN} -std=c++20 -DNDEBUG -ffp-contract=off
               -fno-strict-aliasing -Wno-narrowing -Wno-pass-failed -Dcuda=hip -DSLUICE_HIP)
  set(header ${PROJECT_SOURCE_DIR}/src/ops/hip/standard_headers.h)
  set(output ${PROJECT_BINARY_DIR}/hip/precompiled/${variant}.pch)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/hip/precompiled)
  add_custom_command(OUTPUT ${output} DEPENDS ${header} ${SLUICE_DEPS_DIR}/hip/.stamp DEPFILE ${output}.d VERBATIM
    COMMAND ${compiler} -S -Xclang -emit-pch -Xclang -fno-pch-timestamp -fpch-instantiate-templates
            -Xclang -dependency-file -Xclang ${output}.d -Xclang -MT -Xclang ${output} -Xclang -sys-header-deps
            ${header} -o ${output})
  set(compiler_for_${variant} ${compiler} -Xclang -include-pch -Xclang ${output} PARENT_SCOPE)
endfunction()

# Compiles a kernels' file. CACHED allows ccache, which knows of no inputs but the headers.
function(sluice_clang variant output source)
  cmake_parse_arguments(ARG "CACHED" "" "OPTIONS;DEPENDS" ${ARGN})
  set(launcher "")
  if(ARG_CACHED)
    set(launcher env CCACHE_SLOPPINESS=pch_defines,time_macros ${CMAKE_CXX_COMPILER_LAUNCHER})
  endif()
  cmake_path(GET output PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${output} DEPENDS ${source} ${ARG_DEPENDS} ${PROJECT_BINARY_DIR}/hip/precompiled/${variant}.pch
    ${kernel_headers} WORKING_DIRECTORY ${PROJECT_BINARY_DIR} VERBATIM
    COMMAND ${launcher} ${compiler_for_${variant}} ${ARG_OPTIONS} -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_BINARY_DIR}/layers/ops
            -include ops/hip/dialect.cuh -c ${source} -o ${output})
endfunction()
