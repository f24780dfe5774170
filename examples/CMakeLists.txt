cmake_minimum_required(VERSION 3.13)
project(derain_video CXX)

find_package(OpenVINO REQUIRED COMPONENTS Runtime)
add_executable(derain_video derain_video.cpp)
target_compile_features(derain_video PRIVATE cxx_std_17)
target_link_libraries(derain_video PRIVATE openvino::runtime)
