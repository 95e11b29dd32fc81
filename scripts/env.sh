# shellcheck shell=bash
# Paths, pinned versions and helpers that every script shares.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
GLEANER_CACHE=${GLEANER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gleaner}
CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$GLEANER_CACHE/target}

KUBERNETES_VERSION=${GLEANER_LAB_KUBERNETES:-1.34.3}
HELM_VERSION=4.2.0
HELM3_VERSION=3.19.0
ETCD_VERSION=3.4.16
COREDNS_VERSION=1.8.4
ONNXRUNTIME_VERSION=1.24.2
SEAWEEDFS_VERSION=4.18

# The image is built for these, with one space between them.
ARCHITECTURES=${ARCHITECTURES:-amd64}
ARM_TARGET=aarch64-unknown-linux-gnu

TOOLS=$GLEANER_CACHE/tools-$KUBERNETES_VERSION-$HELM_VERSION-$ETCD_VERSION-$COREDNS_VERSION-$ONNXRUNTIME_VERSION
# `make image` and `make dist` need only Helm and ONNX Runtime.
[[ -z ${PACKAGING_ONLY:-} ]] || TOOLS=$GLEANER_CACHE/packaging-$HELM_VERSION-$ONNXRUNTIME_VERSION
SEAWEEDFS=$GLEANER_CACHE/seaweedfs-$SEAWEEDFS_VERSION
HELM3=$GLEANER_CACHE/helm-$HELM3_VERSION
MODELS=$GLEANER_CACHE/models
export REPO GLEANER_CACHE CARGO_TARGET_DIR TOOLS SEAWEEDFS HELM3 MODELS

# The status of `lab up` when the node's kernel or its emulator crashed.
export NODE_CRASHED=75

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# rerun_as_root ARGUMENT...: returns only if this script already runs as root.
rerun_as_root() {
    ((EUID == 0)) ||
        exec sudo --preserve-env=GLEANER_CACHE,CARGO_TARGET_DIR,GLEANER_LAB_MIRROR,GLEANER_LAB_KUBERNETES,GLEANER_LAB_KERNEL,GLEANER_CHAOS_REPORT,http_proxy,https_proxy \
            "$0" "$@"
}

# install_packages PACKAGE...: does nothing if Debian has them already.
install_packages() {
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
}

# download URL FILE: the file appears only once it is whole.
download() {
    mkdir -p "$(dirname "$2")"
    curl --fail --location --retry 3 --silent --show-error --output "$2.part" "$1"
    mv "$2.part" "$2"
}

has_sha256() { [[ -f $1 ]] && sha256sum --check --status <<<"$2  $1"; }

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

# conda_install PREFIX PACKAGE...
conda_install() {
    "$(conda_client)" create --yes --quiet --override-channels --channel conda-forge --prefix "$@" >&2
}

is_multi_arch() { [[ $ARCHITECTURES == *\ * ]]; }

# programs_for ARCHITECTURE: prints the folder of its release binaries.
programs_for() {
    if [[ $1 == arm64 ]]; then echo "$CARGO_TARGET_DIR/$ARM_TARGET/release"; else echo "$CARGO_TARGET_DIR/release"; fi
}

# Prints the path of ONNX Runtime for Arm, which it first takes from Microsoft's wheel.
arm_onnxruntime() {
    local folder=$GLEANER_CACHE/onnxruntime-arm64-$ONNXRUNTIME_VERSION
    local library=$folder/wheel/onnxruntime/capi/libonnxruntime.so.$ONNXRUNTIME_VERSION
    if [[ ! -e $library ]]; then
        install_packages python3-venv && python3 -m venv --clear "$folder" &&
            "$folder/bin/pip" install --quiet --disable-pip-version-check --no-deps --no-compile --python-version 3.12 \
                --platform manylinux_2_28_aarch64 --target "$folder/wheel" "onnxruntime==$ONNXRUNTIME_VERSION" >&2 || return
    fi
    echo "$library"
}
