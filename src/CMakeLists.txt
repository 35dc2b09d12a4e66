# The layers, lowest first. docs/architecture.md says what each is for.

sluice_layer(base PUBLIC deps::fmt Threads::Threads PRIVATE deps::json deps::sodium deps::spdlog deps::utf8proc deps::xxhash)
sluice_layer(types USES base)
sluice_layer(platform USES base PUBLIC ${CMAKE_DL_LIBS} EXCEPT "/platform/${SLUICE_OTHER_SYSTEM}/")
sluice_layer(net USES platform PRIVATE deps::curl)
sluice_layer(checkpoint USES types platform PRIVATE deps::json deps::pcre2 deps::sodium)
sluice_layer(hub USES net checkpoint PRIVATE deps::json deps::md deps::sodium)
sluice_layer(media USES types net PRIVATE deps::gif deps::jpeg deps::png deps::sodium deps::webpdemux)
sluice_layer(text USES media PUBLIC deps::json PRIVATE deps::jinja deps::jsoncons deps::pcre2 deps::utf8proc deps::xgrammar)
sluice_layer(device USES types platform)
sluice_layer(ranks USES device)
sluice_layer(ops USES device EXCEPT "/ops/[^/]+/")
include(${PROJECT_SOURCE_DIR}/cmake/GgmlCodebooks.cmake)
include(ops/backends.cmake)
sluice_layer(memory USES ops)
sluice_layer(experts USES memory)
sluice_layer(model USES checkpoint experts)
sluice_layer(engine USES ranks model)
sluice_layer(api USES text engine PRIVATE deps::sodium)
sluice_layer(server USES api PRIVATE deps::boost deps::openssl deps::sodium deps::zlib)
sluice_layer(eval USES text PRIVATE deps::pcre2 deps::png deps::sodium deps::utf8proc)
sluice_layer(bench USES text engine)
sluice_layer(cli USES hub server eval bench PUBLIC deps::cli11 PRIVATE deps::edit deps::sodium deps::yaml EXCEPT "/cli/main\\.cpp$")

# Fitting affine weights is nearly all of a conversion's time, and its clamps vectorise only if they may not trap.
set_source_files_properties(checkpoint/convert/encoders.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
set_source_files_properties(media/resample.cpp ops/pack.cpp ops/pack_ggml.cpp ops/split_bf16.cpp text/json/json.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)
# jsoncons and JSON are slow to optimise, and eval only waits for a server.
set_source_files_properties(text/grammar/schema_validator.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_compile_options(sluice_eval PRIVATE -O1)

if(NOT APPLE)
  target_link_options(sluice_text INTERFACE "LINKER:--wrap=_Znwm,--wrap=_ZdlPvm")  # for text/grammar/work_limit.h
endif()

string(REGEX MATCH "^[0-9]+\\.[0-9]+" cuda_compiler "${CMAKE_CUDA_COMPILER_VERSION}")
target_compile_definitions(sluice_engine PRIVATE SLUICE_CUDA_COMPILER="${cuda_compiler}")

include(${PROJECT_SOURCE_DIR}/cmake/PageLibraries.cmake)
sluice_glob(embedded server *.css *.html *.js *.json *.svg)
list(TRANSFORM embedded REPLACE "^.*/src/server/(.+)$" "\\1=\\0")
list(APPEND embedded ${page_libraries})
list(TRANSFORM embedded REPLACE "^[^=]+=(.+)$" "\\1" OUTPUT_VARIABLE embedded_paths)
set(embed_script ${PROJECT_SOURCE_DIR}/cmake/EmbedFiles.cmake)
set(embedded_page ${CMAKE_CURRENT_BINARY_DIR}/page_files.cpp)
add_custom_command(OUTPUT ${embedded_page} DEPENDS ${embedded_paths} ${embed_script} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded_page} "-DFILES=${embedded}" -P ${embed_script})
target_compile_definitions(sluice_server PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
target_sources(sluice_server PRIVATE ${embedded_page})

# So that a change to the rest of base does not compile spdlog again, nor one to the page Asio.
set_source_files_properties(base/log.cpp ${embedded_page} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(sluice cli/main.cpp)
target_compile_definitions(sluice PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(sluice PRIVATE sluice_cli)
sluice_warnings(sluice)

# Installed, the bundled libraries have a folder of their own, where they cannot stand in for the system's. The program
# finds both them and the pocket model relative to itself.
set_target_properties(sluice PROPERTIES INSTALL_RPATH "${SLUICE_ORIGIN}/../lib/sluice;${CMAKE_INSTALL_RPATH}")
install(TARGETS sluice DESTINATION bin)
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/ DESTINATION lib/sluice)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/models/pocket DESTINATION share/sluice)
