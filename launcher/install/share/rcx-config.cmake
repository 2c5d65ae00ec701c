# find_package(rcx), and then target_link_libraries(PROGRAM rcx::rcx).
if(NOT TARGET rcx::rcx)
  get_filename_component(_rcx_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(rcx::rcx SHARED IMPORTED)
  # RUNPATH, unlike RPATH, yields to the LD_LIBRARY_PATH that `rcx run` sets on each host.
  set_target_properties(rcx::rcx PROPERTIES
    IMPORTED_LOCATION "${_rcx_prefix}/lib/librcx.so"
    IMPORTED_SONAME librcx.so
    INTERFACE_INCLUDE_DIRECTORIES "${_rcx_prefix}/include"
    INTERFACE_LINK_OPTIONS "LINKER:--enable-new-dtags")
  unset(_rcx_prefix)
endif()
