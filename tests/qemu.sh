# shellcheck shell=bash

# Runs commands on one of Debian's kernels, under QEMU's software emulation.

# The Debian release that ships each kernel.
declare -A KERNEL_RELEASES=([5.10]=bullseye [6.1]=bookworm [6.12]=trixie)
KERNEL_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/ringway

# fetch_kernel VERSION: puts the kernel and its modules into the user's cache, once. They come from
# the host's Debian mirror, through package lists of their own, so the host's apt does not change.
fetch_kernel() (
    local version=$1 folder=$KERNEL_CACHE/linux-$1 mirror package
    mkdir -p "$KERNEL_CACHE"
    exec 9>"$folder.lock"
    flock 9
    [[ ! -e $folder/complete ]] || return 0

    echo "Installing Linux $version into $folder" >&2
    rm -rf "$folder"
    mkdir -p "$folder/apt/partial"
    cd "$folder" || return
    # shellcheck disable=SC2016 # apt expands this.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    if [[ -z $mirror ]]; then
        echo "apt knows no Debian mirror: use a Debian host, and run apt-get update" >&2
        return 1
    fi
    echo "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
        "$mirror ${KERNEL_RELEASES[$version]} main" >sources.list
    local -a apt=(
        -o "Dir::Etc::SourceList=$folder/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$folder/apt" -o Dir::State::Status=/dev/null -o "Dir::Cache=$folder/apt"
        -o "APT::Sandbox::User=$(id -un)"
    )
    apt-get -qq "${apt[@]}" update
    package=$(apt-cache "${apt[@]}" depends linux-image-amd64 | awk '$1 == "Depends:" { print $2 }')
    if [[ $package != linux-image-"$version".* ]]; then
        echo "Debian ${KERNEL_RELEASES[$version]} has '$package', which is not Linux $version" >&2
        return 1
    fi
    apt-get -qq "${apt[@]}" download "$package"
    # The guest has no hardware but virtio, so most drivers are left in the package.
    dpkg-deb --fsys-tarfile "$package"_*.deb | tar --extract --transform 's,^\./usr/lib,./lib,' \
        --exclude={sound,drivers/{gpu,media,infiniband,scsi,staging,usb,net/{ethernet,wireless}}}
    mv boot/vmlinuz-* vmlinuz
    depmod --basedir . "$(ls lib/modules)"
    rm -rf apt sources.list boot usr ./*.deb
    touch complete
)

# on_kernel VERSION FOLDER: runs FOLDER/job as root in a guest, and returns its status. The guest sees
# the host's files, but its writes stay in its memory. It has no network device but loopback.
on_kernel() {
    local kernel=$KERNEL_CACHE/linux-$1 folder=$2 status
    make_initrd "$kernel" "$folder"
    : >"$folder/status"
    # With -icount the guest's clock counts instructions, so a busy host trips no test's timeout.
    timeout --foreground "${KERNEL_TIMEOUT:-1h}" qemu-system-x86_64 \
        -accel tcg -icount shift=0 -cpu max,la57=off -m 3G -nodefaults -display none -no-reboot \
        -kernel "$kernel/vmlinuz" -initrd "$folder/initrd" \
        -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
        -virtfs local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap \
        -serial "file:$folder/console" -serial stdio -serial "file:$folder/status" </dev/null || true
    status=$(tr -cd 0-9 <"$folder/status")
    if [[ -z $status ]]; then
        echo "Linux $1 crashed, or ran for longer than KERNEL_TIMEOUT. Its console ends:" >&2
        tail -n 30 "$folder/console" >&2
    fi
    return "${status:-1}"
}

# make_initrd KERNEL FOLDER: writes FOLDER/initrd, which mounts the host's files and starts the job.
make_initrd() {
    local kernel=$1 folder=$2 root=$2/initrd.d module name
    rm -rf "$root"
    mkdir -p "$root"/{bin,modules,host,memory,guest}
    cp /bin/busybox "$root/bin/"
    modprobe --dirname "$kernel" --set-version "$(ls "$kernel/lib/modules")" --show-depends \
        --all virtio_pci 9pnet_virtio 9p overlay | awk '$1 == "insmod" { print $2 }' |
        while read -r module; do
            name=$(basename "$module" .xz)
            [[ -e $root/modules/$name ]] || echo "$name" >>"$root/modules/order"
            xz --decompress --force --stdout "$module" >"$root/modules/$name"
        done
    ln -s "$kernel/lib/modules" "$root/kernel-modules"
    cp "$folder/job" "$root/job"
    cat >"$root/init" <<'INIT'
#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
while read -r module; do insmod "/modules/$module"; done </modules/order
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=262144 host /host
mount -t tmpfs memory /memory
mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work guest /guest
mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t devtmpfs dev /guest/dev
mount -t tmpfs -o mode=755 run /guest/run
mkdir -p /guest/lib/modules
mount --bind "/host$(readlink /kernel-modules)" /guest/lib/modules
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr
ip link set lo up
cp /job /guest/run/job
# The second serial port takes the output and the third the status. stty waits until each has drained.
exec switch_root /guest /bin/bash -c '
    stty -F /dev/ttyS1 raw
    bash /run/job </dev/null 2>&1 | cat >/dev/ttyS1
    echo "${PIPESTATUS[0]}" >/dev/ttyS2
    stty -F /dev/ttyS1 raw; stty -F /dev/ttyS2 raw
    echo b >/proc/sysrq-trigger'
INIT
    chmod +x "$root/init"
    (cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$folder/initrd"
}
