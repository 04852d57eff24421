# Shortens llama.cpp's build. ggml keeps its full optimization. Of the rest, only what runs for each token is optimized,
# and headers are parsed once for many files.
set(TUNECAST_HOT
    src/llama-batch src/llama-grammar src/llama-graph src/llama-kv-cache src/llama-sampler src/llama-vocab src/unicode
    common/sampling common/json tools/server/server-common tools/mtmd/mtmd-image)

function(tunecast_quick_build)
  foreach(target llama llama-common server-context llama-server-impl mtmd cpp-httplib)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE -O0 -w)
      foreach(header algorithm chrono filesystem fstream functional future map regex set sstream unordered_map vector)
        target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
      endforeach()
      foreach(source ${TUNECAST_HOT})
        set_source_files_properties(${CMAKE_SOURCE_DIR}/${source}.cpp TARGET_DIRECTORY ${target}
                                    PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
      endforeach()
    endif()
  endforeach()
  foreach(target llama-common server-context llama-server-impl)
    if(TARGET ${target})
      set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
      # One of its names clashes with another file's.
      set_source_files_properties(${CMAKE_SOURCE_DIR}/common/chat.cpp TARGET_DIRECTORY ${target}
                                  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
  cmake_language(DEFER CALL tunecast_quick_build)
endif()
