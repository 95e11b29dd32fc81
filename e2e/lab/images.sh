# shellcheck shell=bash
# The lab reaches no registry, so its images are built here and copied into the node.

# The names that the chart and examples/ use.
GLEANER_IMAGE=localhost/gleaner:0.1.0
BUSYBOX_IMAGE=docker.io/library/busybox:1.37
TRITON_IMAGE=nvcr.io/nvidia/tritonserver:25.10-py3
DOUBLES_IMAGE=localhost/gleaner-doubles:latest

# build_image NAME TAG CONTAINERFILE CONTEXT [ARGUMENT...]
build_image() {
    local buildah=(buildah --root "$BUILT/storage" --runroot "$BUILT/storage-run" --storage-driver vfs)
    "${buildah[@]}" build --quiet --pull-never --isolation chroot --timestamp 0 \
        --tag "$2" --file "$3" "${@:5}" "$4" >/dev/null
    "${buildah[@]}" push --quiet "$2" "docker-archive:$BUILT/images/$1.tar:$2"
}

build_images() {
    say "Building the images"
    local context=$BUILT/context
    rm -rf "$BUILT"/{storage,storage-run,images} "$context"
    mkdir -p "$BUILT/images" "$context/busybox/bin"

    cp "$DISK/busybox" "$context/busybox/bin"
    chroot "$context/busybox" /bin/busybox --install -s /bin
    install -d --mode 1777 "$context/busybox/tmp"
    build_image busybox "$BUSYBOX_IMAGE" "$HERE/rootfs.Containerfile" "$context/busybox"
    build_image base localhost/base "$HERE/rootfs.Containerfile" "$DISK/base"

    build_image gleaner "$GLEANER_IMAGE" "$REPO/Containerfile" "$CARGO_TARGET_DIR/image" \
        --build-arg BASE=localhost/base --build-arg TARGETARCH=amd64

    install -D --target-directory "$context/doubles" \
        "$CARGO_TARGET_DIR"/release/{dra-double,gpu-double,server-double,trainer-double,tritonserver,libnvidia_ml.so}
    build_image doubles "$DOUBLES_IMAGE" "$HERE/doubles.Containerfile" "$context/doubles"
    rm -rf "$BUILT"/{storage,storage-run} "$context"
}

load_images() {
    say "Loading the images"
    local name ctr="ctr --namespace k8s.io images"
    for name in busybox gleaner doubles; do
        on_node "$ctr import - >/dev/null" <"$BUILT/images/$name.tar"
    done
    on_node "$ctr tag --force $DOUBLES_IMAGE $TRITON_IMAGE >/dev/null"
}
