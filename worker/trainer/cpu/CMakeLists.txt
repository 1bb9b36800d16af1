find_package(dnnl CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

trainshed_library(trainer_cpu
  SOURCES activations.cc attention.cc batch_normalize.cc bfloat16.cc blocked_product.cc blocks.cc
          convolution.cc cpu_backend.cc dense.cc depthwise.cc elementwise.cc embedding.cc kernel.cc
          library.cc map.cc normalize.cc panel_product.cc patch_convolution.cc patches.cc pooling.cc
          recurrent.cc score.cc sparse_convolution.cc thin_product.cc thread_pool.cc update.cc
          vectorized.cc warp.cc winograd.cc winograd_tiles.cc
  DEPS trainer_backend absl::function_ref)
target_link_libraries(trainer_cpu PRIVATE DNNL::dnnl OpenMP::OpenMP_CXX)
# These let loops vectorize, and unlike -ffast-math they keep NaN and the order of sums.
target_compile_options(trainer_cpu PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=fast
                       $<IF:$<BOOL:${TRAINSHED_SANITIZER}>,-O1,-O3>)
# GCC aligns the frames that it moves off the stack, to catch a use after return, to only 32 bytes,
# and then stores AVX-512 vectors in them.
if(TRAINSHED_SANITIZER STREQUAL "address")
  target_compile_options(trainer_cpu PRIVATE --param=asan-use-after-return=0)
endif()
