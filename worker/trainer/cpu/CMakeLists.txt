find_package(dnnl CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
trainshed_library(trainer_cpu
  SOURCES ${sources}
  DEPS trainer_backend absl::function_ref)
target_link_libraries(trainer_cpu PRIVATE DNNL::dnnl OpenMP::OpenMP_CXX)
# These let loops vectorize, and unlike -ffast-math they keep NaN and the order of sums.
target_compile_options(trainer_cpu PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=fast
                       $<IF:$<BOOL:${TRAINSHED_SANITIZER}>,-O1,-O3>)
