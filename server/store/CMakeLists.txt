trainshed_library(server_store
  SOURCES blob_store.cc commit_mark.cc disk_reserve.cc environments.cc ids.cc log_store.cc
          memory_history.cc migration.cc store.cc store_groups.cc
  DEPS base_rpc proto_records scheduler absl::synchronization RocksDB::rocksdb-shared)
