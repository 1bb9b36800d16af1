trainshed_library(server_users
  SOURCES accounts.cc catalog.cc container.cc credentials.cc made_accounts.cc ownership.cc users.cc
  DEPS server_store)
