# Decides whether to build the CUDA back end, and for which GPUs.
oldest_arch=80
oldest_toolkit=12.3
default_arch=90

warn_about_cuda() {
  cuda_warning=$1
  local rule='************************************************************************************************'
  printf '%s\n' "$rule" "WARNING: $1" "$rule" >&2
}

# Sets nvcc, or else nvcc_problem.
find_nvcc() {
  local version
  nvcc_problem=
  nvcc=$(command -v "${CUDACXX:-nvcc}" || command -v "${CUDACXX:-/usr/local/cuda/bin/nvcc}" || true)
  if [[ -z $nvcc ]]; then
    nvcc_problem="there is no ${CUDACXX:-nvcc on PATH or in /usr/local/cuda/bin}"
    return
  fi
  version=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\).*/\1/p' || true)
  if ! printf '%s\n' $oldest_toolkit "$version" | sort -C -V; then
    nvcc_problem="$nvcc is version ${version:-unknown}"
    nvcc=
  fi
}

nvcc_archs() { "$nvcc" --list-gpu-arch | sed 's/^compute_//' | sort -n; }

use_requested_archs() {
  local arch archs
  [[ -n $nvcc ]] || die "SLUICE_CUDA_ARCHS needs the CUDA toolkit, $oldest_toolkit or later, but $nvcc_problem"
  read -ra archs <<<"${SLUICE_CUDA_ARCHS//[,;]/ }"
  for arch in "${archs[@]}"; do
    [[ $arch =~ ^(sm_)?([1-9][0-9]{1,2})([af]?)$ ]] ||
      die "SLUICE_CUDA_ARCHS takes numbers such as \"80,90\", or \"none\", not \"$arch\""
    ((BASH_REMATCH[2] >= oldest_arch)) || die "SLUICE_CUDA_ARCHS: $arch is too old; Sluice needs $oldest_arch or later"
    grep -qx "${BASH_REMATCH[2]}" <<<"$(nvcc_archs)" || die "SLUICE_CUDA_ARCHS: $nvcc cannot compile for $arch"
    cuda_archs+=${cuda_archs:+;}${arch#sm_}
  done
}

# use_gpu_archs ARCH...: those of the installed GPUs.
use_gpu_archs() {
  local arch known
  if [[ -z $nvcc ]]; then
    warn_about_cuda "this machine has an NVIDIA GPU, but $nvcc_problem.
Sluice will run on the CPU ONLY, which is far slower. Install the CUDA toolkit, $oldest_toolkit or later, and run
this again. SLUICE_CUDA_ARCHS=none silences this warning."
    return
  fi
  for arch; do
    known=$(nvcc_archs | awk -v gpu="$arch" '$1 <= gpu { newest = $1 } END { print newest }')
    if ((arch < oldest_arch)); then
      warn_about_cuda "a GPU here is sm_$arch. Sluice needs sm_$oldest_arch or later, and will not use it."
    elif [[ $known == "$arch" ]]; then
      cuda_archs+=${cuda_archs:+;}$arch
    else
      warn_about_cuda "$nvcc is older than this sm_$arch GPU, so the driver will have to translate the kernels
at start-up. Install a newer CUDA toolkit."
      cuda_archs+=${cuda_archs:+;}$known-virtual
    fi
  done
}

# choose_cuda JOB PREVIOUS_ARCHS: sets nvcc, cuda_warning and cuda_archs, which is empty for a CPU-only build.
choose_cuda() {
  local report gpus=()
  cuda_archs= cuda_warning=
  [[ ${SLUICE_CUDA_ARCHS:-} != none ]] || return 0
  find_nvcc
  if [[ -n ${SLUICE_CUDA_ARCHS:-} ]]; then
    use_requested_archs
    return
  fi
  if have nvidia-smi; then
    report=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>&1 || true)
    mapfile -t gpus < <(sed -n 's/^\([0-9]\+\)\.\([0-9]\)$/\1\2/p' <<<"$report" | sort -nu)
    ((${#gpus[@]})) || warn_about_cuda "nvidia-smi finds no usable GPU: ${report%%$'\n'*}"
  fi
  if ((${#gpus[@]})); then
    use_gpu_archs "${gpus[@]}"
  elif [[ -n $nvcc ]]; then
    # With no GPU the tests still compile the kernels. Serving keeps them, so that switching rebuilds nothing.
    cuda_archs=$2
    [[ $1 == serve ]] || cuda_archs=${2:-$default_arch}
  fi
}
