# From the root of the checkout:
#   docker build -f docker/Dockerfile --target embodied -t triga:embodied .
#   docker build -f docker/Dockerfile --target maths --build-arg ENGINE=sglang -t triga:maths .
#   docker run --gpus all --shm-size 16g -it triga:embodied

FROM python:3.11-slim-bookworm AS base
# CUDA's libraries come in torch's wheels, and the driver from NVIDIA's runtime, whose graphics part is opt-in.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1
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
RUN bash requirements/install.sh embodied --device cuda --venv /opt/venv/openvla ${SIMULATORS:+--env "$SIMULATORS"} \
    && ln -s openvla /opt/venv/openvla-oft && ln -s openvla /opt/venv/openpi
ENV VIRTUAL_ENV=/opt/venv/openvla PATH=/opt/venv/openvla/bin:$PATH

FROM base AS maths
# The engines' Triton kernels are compiled as they first run.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ libnuma1 && rm -rf /var/lib/apt/lists/*
ARG ENGINE=vllm
RUN bash requirements/install.sh reason --device cuda --engine "$ENGINE" --venv /opt/venv/reason
ENV VIRTUAL_ENV=/opt/venv/reason PATH=/opt/venv/reason/bin:$PATH
