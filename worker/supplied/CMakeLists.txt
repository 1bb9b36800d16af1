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

# The tools that workers use. Until they are installed, the two programs stay beside their libraries.
file(GLOB_RECURSE lightning_files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} lightning/*.txt
     lightning/*.py lightning/*METADATA)
set(tools ${PROJECT_BINARY_DIR}/lib/trainshed/tools)
foreach(file layer.py ${lightning_files})
  configure_file(${file} ${tools}/${file} COPYONLY)
endforeach()
foreach(name uv py-spy)
  find_program(path_of_${name} ${name} PATHS ${CMAKE_PREFIX_PATH}/bin NO_DEFAULT_PATH REQUIRED)
  file(CREATE_LINK ${path_of_${name}} ${tools}/${name} SYMBOLIC)
  install(PROGRAMS ${path_of_${name}} DESTINATION lib/trainshed/tools)
endforeach()
install(FILES layer.py DESTINATION lib/trainshed/tools)
install(DIRECTORY lightning DESTINATION lib/trainshed/tools PATTERN __pycache__ EXCLUDE)
