# shellcheck shell=bash
# The node's kernel. Each version is fetched when it is first asked for, and they all boot the same disk.

KERNEL_VERSION=${GLEANER_LAB_KERNEL:-6.12}
KERNEL=$BUILT/kernel-$KERNEL_VERSION-$(sha256sum <"$HERE/kernel.sh" | cut -c 1-12)

build_kernel() {
    local suite root=$KERNEL/root
    case $KERNEL_VERSION in
    6.1) suite=bookworm ;;
    6.12) suite=trixie ;;
    *) die "GLEANER_LAB_KERNEL is 6.1 or 6.12, not $KERNEL_VERSION" ;;
    esac
    [[ -e $KERNEL/complete ]] && return
    say "Fetching Linux $KERNEL_VERSION (once)"
    rm -rf "$BUILT/kernel-$KERNEL_VERSION"-*
    mkdir -p "$KERNEL"
    # The node boots with no initramfs, but the package asks for a maker of one, and this is the smallest.
    bootstrap "$suite" "$root" extract base-files,kmod,tiny-initramfs,linux-image-cloud-amd64
    chroot "$root" /sbin/depmod "$(basename "$root"/lib/modules/*)"
    mv "$root"/boot/vmlinuz-* "$KERNEL/vmlinuz"
    mv "$root/lib/modules" "$KERNEL/modules"
    rm -rf "$root"
    touch "$KERNEL/complete"
}

# install_modules FILE: copies the kernel's modules into that disk.
install_modules() {
    (
        cd "$KERNEL" || exit
        find modules -type d -printf 'cd /usr/lib/%h\nmkdir %f\n' -o -type f -printf 'cd /usr/lib/%h\nwrite %p %f\n' |
            debugfs -w -f - "$1" >>"$STATE/logs/debugfs.log" 2>&1
    )
}
