add_library(top_p_kernel OBJECT
  paths/choice.c paths/avx512.c paths/avx2.c paths/neon.c paths/portable.c)
set_target_properties(top_p_kernel PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_options(top_p_kernel PRIVATE -Wall -Wextra)
if(UNIX)
  target_link_libraries(top_p_kernel PUBLIC m)
endif()

sidelight_module(top_p DESTINATION sidelight/sampling NAME _top_p SOURCES binding.c)
target_link_libraries(top_p PRIVATE top_p_kernel)
