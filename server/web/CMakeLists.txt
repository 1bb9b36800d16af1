set(page api.js charts.js devices.js dom.js format.js graphics.css group.js history.js icon.svg
         index.html job.js log.js main.js overview.js page.css parts.js)
list(TRANSFORM page PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/page/)
add_custom_command(
  OUTPUT assets.cc
  COMMAND ${CMAKE_COMMAND} "-DFILES=${page}" -DOUTPUT=assets.cc
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed_assets.cmake
  DEPENDS ${page} embed_assets.cmake
  VERBATIM)

trainshed_library(server_http
  SOURCES acceptor.cc connection.cc http.cc job_tally.cc log_window.cc passes.cc
  DEPS httplib server_store)
# Optimising cpp-httplib takes the compiler far longer than it could ever save.
set_source_files_properties(http.cc PROPERTIES COMPILE_OPTIONS -Og)

# Its CMake package would also look for the parts that serve and push.
find_library(PROMETHEUS_CORE prometheus-cpp-core REQUIRED)

trainshed_library(server_web
  SOURCES api.cc ${CMAKE_CURRENT_BINARY_DIR}/assets.cc dashboard.cc metrics.cc
  DEPS base_json server_http server_rpc ${PROMETHEUS_CORE})
