#!/bin/sh
# Compiles the shaders into the given folder, by default this one. Needs glslc.
set -eu
here=$(dirname "$0")
for shader in quantize dequantize; do
  for storage in buffer rgba32f rgba16f; do
    [ $storage = buffer ] && define= || define=-DTEXTURE=$storage
    glslc -O -Werror --target-env=vulkan1.1 $define "$here/$shader.comp" -o "${1:-$here}/${shader}_$storage.spv"
  done
done
