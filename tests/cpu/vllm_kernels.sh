#!/usr/bin/env bash
# usage: bash tests/cpu/vllm_kernels.sh PYTHON SOURCE
#
# Compiles, from vLLM's SOURCE, the CPU kernels that its wheel lacks: only those of a dense float32 model whose heads
# have size 64, for AVX2. Any other kernel aborts if it is called.
set -euo pipefail
site=$("$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
cd "$2/csrc/cpu"

sed -i -E 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [64]/; s/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' generate_cpu_attn_dispatch.py
"$1" generate_cpu_attn_dispatch.py
sed -i -E 's/AT_DISPATCH_CASE\(at::ScalarType::(BFloat16|Half), __VA_ARGS__\)//' cpu_types_x86.hpp
# Without oneDNN's operators, vLLM multiplies with torch.
sed -i 's/^#if defined(__AVX512F__) || defined(__AVX2__) ||  /#if defined(__AVX512F__) || /' torch_bindings.cpp

# As one unit, for reading torch's headers is most of the work.
printf '#include "%s.cpp"\n' cpu_attn utils cpu_isa activation layernorm pos_encoding sampling_kernels torch_bindings > all.cpp
g++ -c all.cpp -std=gnu++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -mfma -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -I .. \
  -I "$site/torch/include" -I "$site/torch/include/torch/csrc/api/include" \
  -I "$("$1" -c 'import sysconfig; print(sysconfig.get_path("include"))')"

link() { g++ -shared -fopenmp -o "$site/vllm/_C_AVX2.abi3.so" "$@" -L "$site/torch/lib" -Wl,-rpath,"$site/torch/lib" -ltorch_cpu -lc10; }
link all.o
ldd -r "$site/vllm/_C_AVX2.abi3.so" | awk '/^undefined symbol: _Z/ { print "void " $3 "(void) { __builtin_abort(); }" }' > absent.c
gcc -c -fPIC absent.c
link all.o absent.o
# The names that vLLM looks for on a processor with AVX-512.
for name in _C _C_AVX512; do ln -sf _C_AVX2.abi3.so "$site/vllm/$name.abi3.so"; done
