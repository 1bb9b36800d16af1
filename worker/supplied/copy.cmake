# Fills FOLDER afresh with finder.py, and with the PACKAGES that it falls back on.
file(REMOVE_RECURSE ${FOLDER})
file(COPY ${PACKAGES} DESTINATION ${FOLDER}/trainshed/fallback NO_SOURCE_PERMISSIONS
     PATTERN __pycache__ EXCLUDE)
file(COPY_FILE ${CMAKE_CURRENT_LIST_DIR}/finder.py ${FOLDER}/trainshed/__init__.py)
file(TOUCH ${FOLDER}/trainshed/__init__.py)
