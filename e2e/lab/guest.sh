# shellcheck shell=bash
# The node: a QEMU guest with 2 sockets x 2 cores x 2 threads, systemd and cgroup v2.

on_node() {
    in_lab ssh -F none -i "$STATE/ssh-key" -o LogLevel=ERROR -o BatchMode=yes -o ConnectTimeout=20 \
        -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
        -o ControlMaster=auto -o ControlPath="$STATE/ssh.sock" -o ControlPersist=yes \
        "root@$NODE_IP" "$@"
}

start_guest() {
    # Emulation is slow at five-level paging and memory protection, and at the byte-wise copies that the other flags invite.
    local accelerator=(-accel "tcg,thread=multi" -cpu "max,vendor=GenuineIntel,-la57,-smap,-pku,-erms,-fsrm,-fsrs,-fsrc,-fzrm")
    local how="emulated CPUs" libraries=$DISK/qemu/usr/lib/x86_64-linux-gnu
    # Some virtual machines have a /dev/kvm that cannot run a guest.
    if [[ -w /dev/kvm ]] && grep -Eqw 'vmx|svm' /proc/cpuinfo; then
        accelerator=(-accel kvm -cpu "host,topoext=on") how=KVM
    fi
    # Emulation makes every wake-up and new address dear, so Go's runtime and the kernel are told to spare them.
    local thrift="mitigations=off nowatchdog init_on_alloc=0 norandmaps systemd.setenv=GOMAXPROCS=2 systemd.setenv=GOGC=400"
    say "Booting the node (Linux $KERNEL_VERSION, $how)"
    daemon qemu "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$DISK/qemu/usr/bin/qemu-system-x86_64" \
        -L "$DISK/qemu/usr/share/qemu" -L "$DISK/qemu/usr/share/seabios" -machine q35 "${accelerator[@]}" \
        -nodefaults -display none -serial "file:$STATE/logs/console.log" \
        -smp 8,sockets=2,cores=2,threads=2 -m 6G \
        -object memory-backend-ram,id=ram0,size=3G -numa node,nodeid=0,cpus=0-3,memdev=ram0 \
        -object memory-backend-ram,id=ram1,size=3G -numa node,nodeid=1,cpus=4-7,memdev=ram1 \
        -kernel "$KERNEL/vmlinuz" \
        -append "root=/dev/nvme0n1 rootwait rw console=ttyS0 net.ifnames=0 quiet $thrift" \
        -drive "file=$STATE/node.img,format=raw,if=none,id=disk,cache=unsafe" -device nvme,drive=disk,serial=lab \
        -netdev tap,id=net,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=net,romfile= \
        -device virtio-rng-pci \
        -smbios "type=11,value=io.systemd.credential.binary:ssh.authorized_keys.root=$(base64 --wrap 0 "$STATE/ssh-key.pub")"
}

boot_guest() {
    ssh-keygen -q -t ed25519 -N '' -f "$STATE/ssh-key"
    copy_disk "$STATE/node.img"
    install_modules "$STATE/node.img"
    start_guest
}

join_guest() {
    wait_for "the node's SSH server" 400 on_node true
    say "Joining the node to the cluster"
    # The kernel patches its scheduler's code when the first CPU quota comes and when the last goes, which stalls
    # every emulated CPU. So one quota, too high to matter, is set now and stays.
    on_node systemctl set-property init.scope CPUQuota=800%
    tar --create --directory "$STATE" kubelet.kubeconfig kube-proxy.kubeconfig |
        on_node 'tar --extract --directory /etc/kubernetes && systemctl start kubelet kube-proxy'
    wait_for "the kubelet" 400 in_lab kubectl wait --for condition=Ready node/lab-node --timeout 5s
    # The GPU node is tainted and labelled as NVIDIA's GPU operator would leave it.
    in_lab kubectl label node lab-node nvidia.com/gpu.present=true nvidia.com/gpu.product=NVIDIA-A100-SXM4-40GB >/dev/null
}

# As after a power cut, except that the disk is whole. A warm reset can leave an emulated CPU without its timer.
reboot_guest() {
    on_node sync
    on_node -O exit 2>/dev/null
    kill -KILL "$(<"$STATE/qemu.pid")"
    # With no such file, the end of this QEMU is not taken for a crash.
    rm "$STATE/qemu.pid"
    wait_for "the end of the old node" 60 is_tap_free
    start_guest
    wait_for "the node, after its reboot," 400 on_node true
    on_node systemctl start kubelet kube-proxy
}

# QEMU's last thread holds the device for some time after its first has gone.
is_tap_free() { [[ $(in_lab ip link show tap0) == *NO-CARRIER* ]]; }

# A process that has ended has no open files, even while it waits to be reaped.
has_qemu_ended() { [[ -s $STATE/qemu.pid && ! -e /proc/$(<"$STATE/qemu.pid")/fd/0 ]]; }

has_guest_crashed() { has_qemu_ended || grep -qs 'Kernel panic' "$STATE/logs/console.log"; }

describe_crash() {
    if has_qemu_ended; then
        say "The node's emulator had crashed"
        tail -n 3 "$STATE/logs/qemu.log" >&2
    else
        say "The node's kernel had crashed:"
        grep -E 'Oops|BUG|RIP|Kernel panic' "$STATE/logs/console.log" >&2
    fi
}

node_has_gpus() {
    [[ $(in_lab kubectl get node lab-node -o 'jsonpath={.status.allocatable.nvidia\.com/gpu}') -gt 0 ]]
}

set_cpu_policy() {
    [[ ${1:-} == none || ${1:-} == static ]] || die "the CPU policy is none or static"
    on_node "grep -qx 'cpuManagerPolicy: $1' /etc/kubernetes/kubelet.yaml || {
        systemctl stop kubelet &&
        sed -i 's/^cpuManagerPolicy:.*/cpuManagerPolicy: $1/' /etc/kubernetes/kubelet.yaml &&
        rm -f /var/lib/kubelet/cpu_manager_state &&
        systemctl start kubelet; }"
    wait_for "the kubelet" 400 on_node "grep -q '\"policyName\":\"$1\"' /var/lib/kubelet/cpu_manager_state"
}
