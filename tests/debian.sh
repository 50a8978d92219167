# shellcheck shell=bash

# install_missing PROGRAM=PACKAGE...: as root on Debian, installs the package of each absent program
# or file. Anywhere else it installs nothing, and whatever needs the program says that it is absent.
install_missing() {
    local -a packages=()
    local need
    for need in "$@"; do
        [[ -e ${need%=*} ]] || command -v "${need%=*}" >/dev/null || packages+=("${need#*=}")
    done
    ((${#packages[@]} > 0 && EUID == 0)) && [[ -e /etc/debian_version ]] || return 0

    echo "Installing ${packages[*]}" >&2
    install_without_starting "${packages[@]}"
}

# The tests start their own servers, so a package's service must run neither now nor at boot.
install_without_starting() (
    local policy=/usr/sbin/policy-rc.d before package unit
    if [[ ! -e $policy ]]; then
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    before=$(enabled_services)

    apt-get update -qq || true
    # One at a time, so that a package which this release lacks does not cost the others.
    for package in "$@"; do
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
            -o DPkg::Lock::Timeout=120 "$package" >/dev/null || echo "Could not install $package" >&2
    done

    for unit in $(comm -13 <(echo "$before") <(enabled_services)); do
        systemctl --quiet disable "$unit" || true
    done
)

enabled_services() {
    [[ -d /run/systemd/system ]] || return 0
    systemctl list-unit-files --type=service --state=enabled --no-legend | cut -d ' ' -f 1 | sort
}

# unpack_from_sid PROGRAM PACKAGE: unpacks a package of Debian sid with its libraries, once, into the
# user's cache, and prints the path of a script that runs PROGRAM from there. It uses the host's Debian
# mirror, and installs nothing on the host.
unpack_from_sid() (
    set -e
    local program=$1 package=$2 prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ringway/sid-$2
    local script=$prefix/${1##*/} mirror deb loader
    if [[ ! -x $script ]]; then
        echo "Unpacking $package from Debian sid into $prefix" >&2
        # shellcheck disable=SC2016
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
        rm -rf "$prefix"
        mkdir -p "$prefix"/apt/{lists,archives}/partial
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?run apt-get update first} sid main" \
            >"$prefix/apt/sources.list"
        local -a apt=(apt-get -qq -o Dir::Etc::SourceList="$prefix/apt/sources.list" -o Dir::Etc::SourceParts=-
            -o Dir::State="$prefix/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$prefix/apt"
            -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)")
        "${apt[@]}" update >&2
        "${apt[@]}" install -y --download-only --no-install-recommends "$package" >&2
        for deb in "$prefix"/apt/archives/*.deb; do
            dpkg-deb --extract "$deb" "$prefix/root"
        done
        rm -rf "$prefix/apt"
        loader=$(find "$prefix"/root/usr/lib/*-linux-* -maxdepth 1 -name 'ld-linux*' | head -n 1)
        printf '#!/bin/sh\nexec "%s" --library-path "%s" "%s" "$@"\n' \
            "$loader" "${loader%/*}" "$prefix/root$program" >"$script"
        chmod +x "$script"
    fi
    echo "$script"
)
