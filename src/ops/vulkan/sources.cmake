set(shader_dir ${CMAKE_CURRENT_LIST_DIR}/shaders)
set(module_dir ${PROJECT_BINARY_DIR}/shaders)
file(MAKE_DIRECTORY ${module_dir})
sluice_glob(shaders ${shader_dir} *.comp)
sluice_glob(shader_headers ${shader_dir} *.glsl *.inc)
list(APPEND shader_headers ${shader_dir}/../../ggml_cell.inc ${shader_dir}/../../ggml_layout.inc)
set(modules "")
# The arguments after the shader's path are glslang's.
macro(compile_shader stem shader)
  add_custom_command(OUTPUT ${module_dir}/${stem}.spv DEPENDS ${shader} ${shader_headers} ${SLUICE_GLSLANG} VERBATIM
    COMMAND ${SLUICE_GLSLANG} --quiet --target-env vulkan1.2 -I${shader_dir} -I${shader_dir}/../..
            "-P#extension GL_GOOGLE_include_directive : require" ${ARGN} -o ${module_dir}/${stem}.spv ${shader})
  list(APPEND modules ${module_dir}/${stem}.spv)
endmacro()
foreach(shader IN LISTS shaders)
  cmake_path(GET shader STEM stem)
  compile_shader(${stem} ${shader})
endforeach()
compile_shader(ggml_gemm ${shader_dir}/matmul/gemm.comp -DGGML_WEIGHTS)
set(embedded_shaders ${module_dir}/embedded_shaders.cpp)
add_custom_command(OUTPUT ${embedded_shaders} DEPENDS ${modules} ${CMAKE_CURRENT_LIST_DIR}/embed_shaders.cmake VERBATIM
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded_shaders} "-DFILES=${modules}" -P ${CMAKE_CURRENT_LIST_DIR}/embed_shaders.cmake)

# A batch of its own, so that a change to the other back ends does not compile Vulkan's headers again.
sluice_glob(sources ops/vulkan *.cpp)
add_library(sluice_vulkan OBJECT ${sources} ${embedded_shaders})
set_source_files_properties(ops/vulkan/libraries.cpp ${embedded_shaders} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(sluice_vulkan PRIVATE ${PROJECT_BINARY_DIR}/layers/ops)
target_link_libraries(sluice_vulkan PRIVATE sluice_device deps::vulkan)
sluice_warnings(sluice_vulkan)
target_sources(sluice_ops PRIVATE $<TARGET_OBJECTS:sluice_vulkan>)
