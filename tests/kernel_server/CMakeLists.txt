add_executable(server server.cpp)
target_include_directories(server PRIVATE ${backends})
target_link_libraries(server PRIVATE ${CMAKE_DL_LIBS})
