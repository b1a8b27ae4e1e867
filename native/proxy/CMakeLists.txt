# It reads a socket by its descriptor. On Windows the proxy's Python does every tick.
if(UNIX)
  sidelight_module(lane DESTINATION sidelight/proxy/shaping NAME _lane SOURCES lane.c merge.c)
endif()
