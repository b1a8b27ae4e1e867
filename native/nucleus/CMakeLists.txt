sidelight_module(sidelight_nucleus DESTINATION sidelight/nucleus/match NAME _search
  SOURCES module.c search.c portable.c avx2.c avx512.c neon.c)
target_compile_options(sidelight_nucleus PRIVATE -O3 -fno-math-errno)
if(UNIX)
  target_link_libraries(sidelight_nucleus PRIVATE m)
endif()
