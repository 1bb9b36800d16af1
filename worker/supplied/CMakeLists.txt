# The Python packages that a job can import though its own Python lacks them.
set(folder ${PROJECT_BINARY_DIR}/lib/trainshed/site-packages)
set(client ${PROJECT_SOURCE_DIR}/client/python/trainshed)
file(GLOB_RECURSE client_files CONFIGURE_DEPENDS ${client}/*.py ${client}/*.binpb)
file(GLOB cloudpickle ${CMAKE_PREFIX_PATH}/lib/python3*/site-packages/cloudpickle)
list(GET cloudpickle 0 cloudpickle)

add_custom_command(
  OUTPUT ${folder}/trainshed/__init__.py
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${folder} "-DPACKAGES=${client};${cloudpickle}"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/copy.cmake
  DEPENDS ${client_files} copy.cmake finder.py
  COMMENT "Copying the Python packages that workers supply"
  VERBATIM)
add_custom_target(supplied_packages DEPENDS ${folder}/trainshed/__init__.py)
install(DIRECTORY ${folder} DESTINATION lib/trainshed PATTERN __pycache__ EXCLUDE)
