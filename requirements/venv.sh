# shellcheck shell=bash
# What the scripts that make a venv share. Source it from the root of the checkout.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/triga/uv
PATH=$PATH:$tools/bin
dry_run=${dry_run:-} device=${device:-$(nvidia-smi -L > /dev/null 2>&1 && echo cuda || echo cpu)}

fail() { echo "error: $*" >&2; exit 2; }
run() { if [[ $dry_run ]]; then echo "$*"; else "$@"; fi; }

# check_driver ENGINE: stops unless the builds to be installed fit the driver. ENGINE is empty if there is none.
# PyPI's torch, vLLM and SGLang are built for CUDA 13, which needs driver 580. PyTorch's own index also has CUDA 12.6.
check_driver() {
  [[ $device == cuda ]] || return 0
  driver=${driver:-$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2> /dev/null | head -n 1 || true)}
  [[ $driver =~ ^[0-9]+ ]] || driver=580
  ((${driver%%.*} >= 525)) ||
    fail "NVIDIA's driver is $driver, and torch needs 525 or later. Upgrade it, or add --device cpu. Nothing was installed."
  ((${driver%%.*} >= 580)) || [[ ! $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null) =~ ^1[0-9]\. ]] ||
    fail "NVIDIA's driver is $driver, but torch for Blackwell GPUs needs 580 or later. Upgrade it. Nothing was installed."
  ((${driver%%.*} >= 580)) || [[ ! $1 ]] ||
    fail "NVIDIA's driver is $driver, but $1 is built for CUDA 13, which needs 580 or later. Upgrade the driver, or add" \
      "--engine hf. With NVIDIA's forward-compatibility package, add --driver 580. Nothing was installed."
}

need_uv() {
  command -v uv > /dev/null || [[ $dry_run ]] && return
  echo "Fetching uv into $tools" >&2
  python3 -m pip install --quiet --upgrade --target "$tools" uv 2> /dev/null ||
    curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$tools/bin sh ||
    fail "uv could not be fetched. That takes pip or curl: \`sudo apt install python3-pip\`."
}

# make_venv DIR ARGUMENT...: a venv with torch for $device, and whatever these arguments of `uv pip install` name.
make_venv() {
  local venv=$1 pins=requirements/constraints.txt
  shift
  check_driver "$([[ $* =~ agentic-([a-z]+) ]] && echo "${BASH_REMATCH[1]}")"
  local backend=cpu
  [[ $device != cuda ]] || backend=$( ((${driver%%.*} >= 580)) && echo cu130 || echo cu126)
  # The stamp is written last, so an install that was interrupted is finished by the next.
  local stamp
  stamp=$venv/installed-$({ cat pyproject.toml $pins requirements/venv.sh; echo "$PWD $backend $*"; } | cksum | cut -d' ' -f1)
  [[ -x $venv/bin/python && -f $stamp && ! $dry_run ]] && return
  need_uv
  [[ -x $venv/bin/python && -f $venv/bin/activate ]] || run uv venv --quiet --allow-existing --python 3.11 "$venv"
  # uv takes a package that it was stopped in the middle of for a whole one. It writes INSTALLER after the other files.
  local record
  for record in "$venv"/lib/*/site-packages/*.dist-info; do [[ ! -d $record || -f $record/INSTALLER ]] || run rm -r "$record"; done
  local install=(run uv pip install --python "$venv/bin/python" --compile-bytecode --constraints "$pins")
  local torch=torch==2.13.0

  # An engine names its own torch, and its kernels are built for PyPI's. Otherwise that is the last resort: it has several GB.
  if [[ $* != *agentic-* && $1 != mkdocs* ]]; then
    if [[ $backend == cu126 ]]; then
      install+=(--torch-backend cu126) # also for whatever else is built against torch
      "${install[@]}" $torch ||
        fail "driver $driver needs torch for CUDA 12.6, and PyTorch's index is out of reach. PyPI's needs driver 580."
    elif [[ $backend == cu130 ]]; then
      "${install[@]}" --torch-backend cu130 $torch
    else # pip would find a local wheel by itself, and uv does not look
      { [[ ${PIP_FIND_LINKS:-} ]] && "${install[@]}" --no-deps --no-index --find-links "$PIP_FIND_LINKS" $torch; } ||
        "${install[@]}" --torch-backend cpu $torch
    fi || echo "PyTorch's index is out of reach. Using PyPI." >&2
    set -- "$@" $torch
  fi
  "${install[@]}" --quiet "$@"
  [[ $dry_run ]] || touch "$stamp"
}
