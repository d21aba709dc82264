# The CUDA sources, compiled as C++ against the shim. Test equipment: never installed.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
xfused_kernel_library(xfused_cuda_emulated ${cuda_sources} scheduler.cpp)
target_include_directories(xfused_cuda_emulated BEFORE PRIVATE .)
# A misaligned access faults on a GPU, so it must fault here too.
target_compile_options(xfused_cuda_emulated PRIVATE -O1 -fno-strict-aliasing -fsanitize=alignment)
target_link_options(xfused_cuda_emulated PRIVATE -fsanitize=alignment)
target_compile_options(xfused_cuda_emulated PRIVATE -fno-sanitize-recover=alignment)
