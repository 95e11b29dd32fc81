# shellcheck shell=bash
# The node's disk, its emulator and the images' base layer, made from Debian's packages and cached.

DISK=$BUILT/disk-$(cat "$HERE/disk.sh" <(find "$HERE/node" -type f | sort | xargs cat) | sha256sum | cut -c 1-12)

# bootstrap SUITE FOLDER VARIANT PACKAGES
bootstrap() {
    mmdebstrap --quiet --variant "$3" --include "$4" \
        --keyring /usr/share/keyrings/debian-archive-keyring.gpg \
        --dpkgopt 'path-exclude=/usr/share/doc/*' --dpkgopt 'path-exclude=/usr/share/locale/*' \
        --dpkgopt force-unsafe-io "$1" "$2" ${GLEANER_LAB_MIRROR:+"$GLEANER_LAB_MIRROR"}
}

build_disk() {
    [[ -e $DISK/complete ]] && return
    say "Building the node's disk (a few minutes, once)"
    rm -rf "$BUILT"/disk-*
    local root=$DISK/root
    mkdir -p "$DISK"
    bootstrap trixie "$root" apt "$(
        printf %s, systemd-sysv dbus kmod procps iproute2 iptables \
            openssh-server ca-certificates containerd runc containernetworking-plugins conntrack
    )busybox-static"
    cp -r --no-preserve ownership "$HERE/node/." "$root"
    echo lab-node >"$root/etc/hostname"
    echo "127.0.0.1 localhost lab-node" >"$root/etc/hosts"
    : >"$root/etc/resolv.conf"
    chroot "$root" systemctl --quiet enable lab-network
    chroot "$root" systemctl --quiet mask apt-daily.timer apt-daily-upgrade.timer getty.target
    mke2fs -q -t ext4 -d "$root" "$DISK/node.img" 12G >/dev/null

    # What the Containerfile's default base holds: a C and C++ runtime, and root certificates.
    bootstrap trixie "$DISK/base" extract base-files,libc6,libstdc++6
    rm -rf "$DISK/base"/{dev,var,usr/share,usr/lib/*/gconv}
    install -D --mode 644 {"$root","$DISK/base"}/etc/ssl/certs/ca-certificates.crt
    cp "$root/usr/bin/busybox" "$DISK/busybox"
    rm -rf "$root"

    # Debian 12's QEMU can run stale code while the guest's kernel patches itself, which crashes the guest.
    bootstrap trixie "$DISK/qemu" extract base-files,qemu-system-x86
    touch "$DISK/complete"
}

# copy_disk FILE: one lab's own copy, with its version of Kubernetes.
copy_disk() {
    cp --sparse=always "$DISK/node.img" "$1"
    printf '%s\n' "cd /usr/local/bin" "write \"$TOOLS/bin/kubelet\" kubelet" "write \"$TOOLS/bin/kube-proxy\" kube-proxy" |
        debugfs -w -f - "$1" >"$STATE/logs/debugfs.log" 2>&1
}
