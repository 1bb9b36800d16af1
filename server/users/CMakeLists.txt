trainshed_library(server_users
  SOURCES accounts.cc catalog.cc credentials.cc users.cc
  DEPS server_store)
