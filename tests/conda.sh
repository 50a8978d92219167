# shellcheck shell=bash

# use_kubernetes: puts etcd, Helm and the programs of Kubernetes on PATH.
use_kubernetes() {
    local version=1.34.3 helm=4.2.0
    use_conda "kubernetes-$version" "kubernetes-server=$version" "kubernetes-client=$version" etcd
    use_conda "helm-$helm" "kubernetes-helm=$helm"
}

# use_aioquic: names a Python with aioquic in LAB_AIOQUIC. It stays off PATH, where its openssl would
# hide the system's.
use_aioquic() {
    local version=1.3.0
    (use_conda "aioquic-$version" "aioquic=$version")
    export LAB_AIOQUIC=${LAB_AIOQUIC:-${XDG_CACHE_HOME:-$HOME/.cache}/ringway/aioquic-$version/bin/python}
}

# use_conda NAME PACKAGE...: puts programs that Debian lacks on PATH. They come from conda-forge,
# once, into the user's cache. Without micromamba it installs nothing, and whatever needs them says
# that they are absent.
use_conda() {
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ringway/$1
    shift
    if [[ ! -e $prefix/complete ]] && command -v micromamba >/dev/null; then
        echo "Installing $* into $prefix" >&2
        rm -rf "$prefix"
        if micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
            "$@" >/dev/null; then
            touch "$prefix/complete"
        else
            echo "Could not install them" >&2
        fi
    fi
    [[ ! -e $prefix/complete ]] || PATH=$prefix/bin:$PATH
}
