# From the root of the checkout:
#   docker build -f docker/Dockerfile --target embodied -t triga:embodied .
#   docker build -f docker/Dockerfile --target maths --build-arg ENGINE=sglang -t triga:maths .
#   docker run --gpus all --shm-size 16g -it triga:embodied

# Any Debian 12 image that has Python 3.11 with its headers and pip.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
# CUDA's libraries come in torch's wheels, and the driver from NVIDIA's runtime, whose graphics part is opt-in.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1
# Triton's kernels, the compiled path's and the engines', are compiled as they first run.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /opt/triga
WORKDIR /opt/triga
RUN ln -s /opt/triga/switch_env /usr/local/bin/switch_env
CMD ["bash"]

FROM base AS embodied
RUN apt-get update && apt-get install --yes --no-install-recommends \
      libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglib2.0-0 libopengl0 libvulkan1 libx11-6 libxext6 \
    && rm -rf /var/lib/apt/lists/*
COPY docker/nvidia_icd.json /usr/share/vulkan/icd.d/nvidia_icd.json
COPY docker/10_nvidia.json /usr/share/glvnd/egl_vendor.d/10_nvidia.json
ENV TRIGA_ASSETS=/opt/assets
# Empty, it fetches no assets: mount them at /opt/assets, and run link_assets.
ARG SIMULATORS=maniskill_libero
ARG DEVICE=cuda
# The oldest NVIDIA driver among the hosts that will run the image. Blackwell GPUs need 580.
ARG DRIVER=535
RUN bash requirements/install.sh embodied --device "$DEVICE" --driver "$DRIVER" --venv /opt/venv/openvla \
      ${SIMULATORS:+--env "$SIMULATORS"} \
    && ln -s openvla /opt/venv/openvla-oft && ln -s openvla /opt/venv/openpi
ENV VIRTUAL_ENV=/opt/venv/openvla PATH=/opt/venv/openvla/bin:$PATH

FROM base AS maths
RUN apt-get update && apt-get install --yes --no-install-recommends libnuma1 ninja-build && rm -rf /var/lib/apt/lists/*
# The image has no nvcc on its PATH, which FlashInfer's sampler would need.
ENV VLLM_USE_FLASHINFER_SAMPLER=0
ARG ENGINE=vllm
# vLLM and SGLang need 580. For older hosts, set this and ENGINE=hf.
ARG DRIVER=580
RUN bash requirements/install.sh reason --device cuda --driver "$DRIVER" --engine "$ENGINE" --venv /opt/venv/reason
ENV VIRTUAL_ENV=/opt/venv/reason PATH=/opt/venv/reason/bin:$PATH
