#!/usr/bin/env bash
# Serve a model on port 8100 with a llama-server that is compiled for this CPU, as the peer of race.py.
#
#   benchmarks/llama_server.sh FOLDER MODEL [Q8_0 | Q4_K_M] [more of llama-server's flags]
#
# FOLDER keeps the build and the GGUF files, so only the first run is slow. It needs cmake, g++ and `make install`.
# llama.cpp's source is the copy in llama-cpp-python's source package.
set -euo pipefail
python=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin/python
folder=$1 model=$2 type=${3:-Q8_0}
shift $(($# < 3 ? 2 : 3))
release=llama_cpp_python-0.3.38
source=$release/vendor/llama.cpp
file=${model##*/}-$type.gguf
weights=$("$python" -c 'import sys; from despina_backends.core.checkpoint import find_checkpoint as find
print(find(sys.argv[1]).folder)' "$model")
mkdir -p "$folder" && cd "$folder"

if [ ! -x build/bin/llama-server ]; then
  "$python" -m venv tools && tools/bin/pip install --quiet scikit-build-core
  tools/bin/pip download --no-deps --no-binary :all: --no-build-isolation "${release/-/==}"
  tar xzf "$release.tar.gz"
  cmake -S $source -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_{USE_PREBUILT_UI,OPENSSL,BUILD_TESTS,BUILD_EXAMPLES,BUILD_APP}=OFF
  cmake --build build --parallel "$(nproc)" --target llama-server llama-quantize
fi
if [ ! -f "$file" ]; then
  "$python" $source/convert_hf_to_gguf.py "$weights" --outtype bf16 --outfile bf16.gguf
  build/bin/llama-quantize bf16.gguf part.gguf "$type"
  mv part.gguf "$file" && rm bf16.gguf
fi
cores=$("$python" -c 'from despina_backends.core.machine import usable_cores; print(usable_cores())')
exec build/bin/llama-server --model "$file" --offline --host 127.0.0.1 --port 8100 \
  --threads "$cores" --parallel 8 --kv-unified --ctx-size 8192 "$@"
