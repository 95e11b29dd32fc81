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

TOOLS=$GLEANER_CACHE/tools-$KUBERNETES_VERSION-$HELM_VERSION-$ETCD_VERSION-$COREDNS_VERSION-$ONNXRUNTIME_VERSION
# `make image` and `make dist` need only Helm and ONNX Runtime.
[[ -z ${PACKAGING_ONLY:-} ]] || TOOLS=$GLEANER_CACHE/packaging-$HELM_VERSION-$ONNXRUNTIME_VERSION
SEAWEEDFS=$GLEANER_CACHE/seaweedfs-$SEAWEEDFS_VERSION
HELM3=$GLEANER_CACHE/helm-$HELM3_VERSION
MODELS=$GLEANER_CACHE/models
export REPO GLEANER_CACHE CARGO_TARGET_DIR TOOLS SEAWEEDFS HELM3 MODELS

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
