"""`trainshed.fit`. A job imports some of these modules, and its Python may lack gRPC."""
