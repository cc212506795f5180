#!/usr/bin/env bash
# usage: bash requirements/install.sh TARGET [OPTION ...]
#
# Makes a venv with builds that fit the GPU's driver, and then runs `triga doctor`. It is safe to run again.
#   embodied          every robot policy, the simulators, and language models on the hf engine
#   reason, agentic   language models; for CUDA also an engine and Megatron
#   docs              builds the manual into site/
#
#   --model openvla|openvla-oft|openpi    one venv holds all three, so this only names it for switch_env
#   --env maniskill_libero|maniskill|libero|metaworld|behavior    also fetch that simulator's assets
#   --engine vllm|sglang|hf               default: vllm. vLLM and SGLang need driver 580, and hf needs 525
#   --device cpu|cuda                     default: cuda if nvidia-smi lists a GPU
#   --driver VERSION                      the NVIDIA driver to install for. Default: this machine's, or else 580
#   --venv DIR                            default: .venv, or .venv-docs
#   --use-mirror                          download from mirrors in mainland China
#   --dev                                 also the linters and the test runner
#   --no-doctor, --dry-run, --help
set -euo pipefail

script=${BASH_SOURCE[0]}
usage() { sed -n '2,17s/^# \{0,1\}//p' "$script"; }
wrong() { echo "error: $*"$'\n\n'"$(usage)" >&2; exit 2; }
one_of() { [[ $2 =~ ^($3)$ ]] || wrong "$1 takes ${3//|/, }, and not '$2'."; echo "$2"; }

target="" model="" env="" engine="" venv="" mirror="" dry_run="" doctor=1 extras=()
while (($#)); do
  [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
  case $1 in
    embodied | reason | agentic | docs) [[ ! $target ]] || wrong "name one target."; target=$1 ;;
    --model) model=$(one_of "$1" "${2:-}" 'openvla|openvla-oft|openpi'); shift ;;
    --env) env=$(one_of "$1" "${2:-}" 'maniskill_libero|maniskill|libero|metaworld|behavior'); shift ;;
    --engine) engine=$(one_of "$1" "${2:-}" 'vllm|sglang|hf'); shift ;;
    --device) device=$(one_of "$1" "${2:-}" 'cpu|cuda'); shift ;;
    --driver) [[ ${2:-} =~ ^[0-9]+(\.[0-9]+)*$ ]] || wrong "--driver takes a version, such as 535."; driver=$2; shift ;;
    --venv) [[ ${2:-} && $2 != -* ]] || wrong "--venv takes a folder."; venv=$2; [[ $venv == /* ]] || venv=$PWD/$venv; shift ;;
    --use-mirror) mirror=1 ;;
    --dev) extras+=(dev) ;;
    --no-doctor) doctor="" ;;
    --dry-run) dry_run=1 ;;
    -h | --help) usage; exit ;;
    *) wrong "$1 is not a target or an option." ;;
  esac
  shift
done
[[ $target ]] || wrong "name a target."
[[ $target == embodied || ! $model$env ]] || wrong "--model and --env are for the target embodied."
[[ $target =~ reason|agentic || ! $engine ]] || wrong "--engine is for the targets reason and agentic."

cd "$(dirname "$script")/.."
source requirements/venv.sh
if [[ $mirror ]]; then
  run export {UV_DEFAULT_INDEX,PIP_INDEX_URL}"=https://pypi.tuna.tsinghua.edu.cn/simple" HF_ENDPOINT=https://hf-mirror.com \
    TRIGA_CONDA_CHANNEL=https://mirrors.tuna.tsinghua.edu.cn/anaconda/cloud/conda-forge
fi
[[ $venv ]] || { [[ $target == docs ]] && venv=$PWD/.venv-docs; } || venv=$PWD/.venv
[[ ! -e $venv || -f $venv/pyvenv.cfg || ! $(ls -A "$venv") =~ [^[:space:]] || -f $venv/CACHEDIR.TAG ]] ||
  fail "$venv holds files, and is not a venv. Choose another with --venv."

if [[ $target == docs ]]; then
  device=cpu make_venv "$venv" mkdocs-material
  run "$venv/bin/mkdocs" build --quiet --strict
  [[ $dry_run ]] || echo "The manual is at $PWD/site/index.html" >&2
  exit
fi

names=(reason agentic)
if [[ $target == embodied ]]; then
  extras+=(embodied) names=(embodied openvla openvla-oft openpi)
elif [[ $device == cuda && $engine == hf ]]; then
  extras+=(megatron)
elif [[ $device == cuda ]]; then
  extras+=("agentic-${engine:-vllm}" megatron) names+=("${engine:-vllm}")
elif [[ $engine != hf ]]; then
  echo "With no GPU, ${engine:-vllm} and Megatron are left out, and runs use engine=hf. --device cuda installs them." >&2
fi
extras+=(verl)
make_venv "$venv" --editable ".[$(IFS=,; echo "${extras[*]}")]"
run mkdir -p .venvs
for name in "${names[@]}"; do run ln -sfn "$venv" ".venvs/$name"; done

status=0
if [[ $target == embodied && $(uname) == Linux ]]; then
  run "$venv/bin/python" -m triga_envs.vulkan
  for simulator in ${env//_/ }; do
    [[ $simulator != libero && $simulator != maniskill ]] || run "$venv/bin/link_assets" --fetch "$simulator" || status=1
    # Without PhysX's GPU library ManiSkill still runs, and the first run tries to fetch it again.
    [[ $simulator != maniskill || $device != cuda ]] || run "$venv/bin/link_assets" --fetch sapien || true
  done
  [[ $env != behavior ]] || echo "BEHAVIOR installs Isaac Sim and its assets itself, under their licences: see below." >&2
fi
# shellcheck disable=SC2086  # each simulator is a word
[[ ! $doctor ]] || run "$venv/bin/triga" doctor ${env//_/ } || echo "Triga is installed. Whatever is not BROKEN above works." >&2
[[ $dry_run || ! $doctor ]] || echo "Activate it with: source switch_env ${model:-$target}" >&2
exit $status
